"""A helper's loop: it forks for each of the worker's requests, and kills the fork when the worker says so.

A request is JSON, with a channel and further descriptors. The fork may answer on the channel. The worker shuts its side
to have the fork killed. However the fork ends, the last message on its channel is its exit status.

One request needs no fork: `socket` asks for one that belongs to an episode's network.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import kernel

LONGEST_MESSAGE = 2**17
MOST_DESCRIPTORS = 8


class Request(NamedTuple):
    message: dict[str, Any]
    channel: int
    descriptors: list[int]


def tell(channel: int, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
    """Does nothing if the worker has left."""
    sender = socket.socket(fileno=channel)
    with contextlib.suppress(ConnectionError):
        socket.send_fds(sender, [json.dumps(message).encode()], descriptors)
    sender.detach()


def tell_error(channel: int, error: OSError) -> None:
    tell(channel, {"errno": error.errno, "error": str(error)[:500]})


class Forker:
    def __init__(self, control: int, fork: Callable[[Request], int]) -> None:
        """`fork` starts a request's process, in a pid namespace of its choice, and returns as `os.fork` does."""
        self._control = socket.socket(fileno=control)
        self._start_child = fork
        self._own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
        self._own_network = os.open("/proc/self/ns/net", os.O_RDONLY)
        self._channels: dict[int, int] = {}  # by the fork's process id
        self._forks: dict[int, int] = {}  # by channel, for those that are not yet killed
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._child_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        self._poll = select.poll()
        self._poll.register(self._control, select.POLLIN)
        self._poll.register(self._woken, select.POLLIN)

    def fork_on_request(self) -> Request:
        """Returns only in a fork, which leads a session and has none of the other forks' descriptors."""
        while True:
            ready = {descriptor for descriptor, _ in self._poll.poll()}
            for channel in ready.intersection(self._forks):
                _kill(self._stop_watching(channel))
            if self._woken in ready:
                os.read(self._woken, 65536)
                self._reap()
            if self._control.fileno() in ready:
                request = self._receive()
                if self._serve(request):
                    self._forget_the_helper()
                    os.setsid()
                    return request

    def _receive(self) -> Request:
        message, descriptors, _, _ = socket.recv_fds(self._control, LONGEST_MESSAGE, MOST_DESCRIPTORS)
        if not message:  # the worker has left
            os._exit(0)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return Request(json.loads(message), descriptors[0], descriptors[1:])

    def _serve(self, request: Request) -> bool:
        """Returns whether this is the fork."""
        try:
            if request.message["do"] == "socket":
                self._send_socket(request)
            elif self._fork(request):
                return True
        except OSError as error:
            tell_error(request.channel, error)
            _report_end(request.channel, 1)
        for descriptor in request.descriptors:
            os.close(descriptor)
        return False

    def _send_socket(self, request: Request) -> None:
        kernel.enter(request.descriptors[0], kernel.NEW_NETWORK)
        try:
            with socket.socket() as made:
                tell(request.channel, {}, [made.fileno()])
        finally:
            kernel.enter(self._own_network, kernel.NEW_NETWORK)
        _report_end(request.channel, 0)

    def _fork(self, request: Request) -> bool:
        child = None
        try:
            child = self._start_child(request)
        finally:
            if child != 0:
                kernel.enter(self._own_pids, kernel.NEW_PIDS)
        if child:
            self._channels[child] = request.channel
            self._forks[request.channel] = child
            self._poll.register(request.channel, select.POLLIN)
        return not child

    def _reap(self) -> None:
        """The kernel reports the end of a namespace's first process after that of all its others."""
        while self._channels:
            child, status = os.waitpid(-1, os.WNOHANG)
            if not child:
                return
            channel = self._channels.pop(child)
            if channel in self._forks:
                self._stop_watching(channel)
            _report_end(channel, os.waitstatus_to_exitcode(status))

    def _stop_watching(self, channel: int) -> int:
        self._poll.unregister(channel)
        return self._forks.pop(channel)

    def _forget_the_helper(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self._child_handler)
        self._control.close()
        for descriptor in (self._own_pids, self._own_network, self._woken, self._wake, *self._channels.values()):
            os.close(descriptor)


def _kill(child: int) -> None:
    os.kill(child, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):  # it had no group yet
        os.killpg(child, signal.SIGKILL)


def _report_end(channel: int, status: int) -> None:
    tell(channel, {"status": status})
    os.close(channel)
