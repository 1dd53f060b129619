"""The template: forks an episode for each request, and ends it when the worker says so.

A request is a port, with descriptors: the episode's output, its channel and, for a trial, the socket for its report.
The worker shuts its side of the channel to have the episode killed. However an episode ends, the last message on its
channel is its exit status, which is sent when none of its processes is left.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import select
import signal
import socket
import sys
from typing import NamedTuple

from . import kernel
from .command import Command
from .episode import serve
from .libraries import Libraries
from .plan import Plan, calling
from .root import EpisodeRoots


class Request(NamedTuple):
    port: int
    output: int
    channel: int
    trial: list[int]


def main() -> None:
    plan = Plan.read()
    os.set_inheritable(plan.control, False)
    kernel.forbid_new_capabilities()
    roots = EpisodeRoots()
    command = Command(plan.arguments)
    libraries = Libraries(plan, command)
    libraries.compile_own_modules()
    hazard = libraries.load() if plan.is_warm else ""
    os.write(plan.control, json.dumps({"hazard": hazard}).encode())
    if hazard:
        os._exit(0)
    sys.stdout.flush()
    sys.stderr.flush()
    gc.freeze()  # or each fork's first collection would copy every page

    request = Forker(plan.control).fork_on_request()

    _separate(request, roots)
    os.chdir(plan.workdir)
    if plan.is_warm:
        libraries.reseed()
        serve(command, request.port, request.channel)
    else:
        for descriptor in (request.channel, *request.trial):
            os.set_inheritable(descriptor, True)
        entry = calling("episode", request.port, request.channel, *request.trial)
        os.execve(plan.python, [plan.python, *command.flags, *entry], plan.variables)


def _separate(request: Request, roots: EpisodeRoots) -> None:
    os.dup2(request.output, 1)
    os.dup2(request.output, 2)
    os.close(request.output)
    os.setsid()  # or a signal to its group would reach every episode
    kernel.unshare(kernel.NEW_MOUNTS | kernel.NEW_IPC)
    roots.enter_new()
    kernel.drop_capabilities()


class Forker:
    def __init__(self, control: int) -> None:
        self._control = socket.socket(fileno=control)
        self._own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
        self._channels: dict[int, int] = {}  # by the server's process id
        self._servers: dict[int, int] = {}  # by channel, for those that are not yet killed
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._child_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        self._poll = select.poll()
        self._poll.register(self._control, select.POLLIN)
        self._poll.register(self._woken, select.POLLIN)

    def fork_on_request(self) -> Request:
        """Returns only in a fork, which has none of the other episodes' descriptors."""
        while True:
            ready = {descriptor for descriptor, _ in self._poll.poll()}
            for channel in ready.intersection(self._servers):
                os.kill(self._stop_watching(channel), signal.SIGKILL)
            if self._woken in ready:
                os.read(self._woken, 65536)
                self._reap()
            if self._control.fileno() in ready:
                request = self._receive()
                if self._fork(request):
                    self._forget_the_template()
                    return request

    def _receive(self) -> Request:
        message, descriptors, _, _ = socket.recv_fds(self._control, 16, 3)
        if not message:  # the worker has left
            os._exit(0)
        return Request(int(message), descriptors[0], descriptors[1], descriptors[2:])

    def _fork(self, request: Request) -> bool:
        """Returns whether this is the fork."""
        try:
            kernel.unshare(kernel.NEW_PIDS)
            server = os.fork()
        except OSError as error:
            os.write(request.output, f"this host allows no more processes or namespaces: {error}".encode())
            _report_end(request.channel, 1)
        else:
            if server == 0:
                return True
            self._channels[server] = request.channel
            self._servers[request.channel] = server
            self._poll.register(request.channel, select.POLLIN)
        kernel.enter(self._own_pids)  # so that the next fork can have a new namespace too
        for descriptor in (request.output, *request.trial):
            os.close(descriptor)
        return False

    def _reap(self) -> None:
        """The kernel reports the end of a namespace's first process after that of all its others."""
        while self._channels:
            server, status = os.waitpid(-1, os.WNOHANG)
            if not server:
                return
            channel = self._channels.pop(server)
            if channel in self._servers:
                self._stop_watching(channel)
            _report_end(channel, os.waitstatus_to_exitcode(status))

    def _stop_watching(self, channel: int) -> int:
        self._poll.unregister(channel)
        return self._servers.pop(channel)

    def _forget_the_template(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self._child_handler)
        self._control.close()
        for descriptor in (self._own_pids, self._woken, self._wake, *self._channels.values()):
            os.close(descriptor)


def _report_end(channel: int, status: int) -> None:
    with contextlib.suppress(ConnectionError):
        os.write(channel, b"%d" % status)
    os.close(channel)
