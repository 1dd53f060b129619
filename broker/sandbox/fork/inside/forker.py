"""The template: imports the libraries, and then forks an episode for each request.

A request's descriptors are the episode's output and, for a trial, the socket for its report. The answer's are the
episode's network and, if it may call out, the other end of its interface.
"""

from __future__ import annotations

import gc
import os
import sys

from ...linux import kernel, network
from ...linux.forker import Forker, Request, tell
from .command import Command
from .libraries import Libraries
from .plan import Plan, calling
from .root import EpisodeRoots


def main(control: int) -> None:
    plan = Plan.read()
    os.set_inheritable(control, False)
    kernel.forbid_new_capabilities()
    roots = EpisodeRoots()
    command = Command(plan.arguments)
    libraries = Libraries(plan, command)
    libraries.compile_own_modules()
    hazard = libraries.load() if plan.is_warm else ""
    tell(control, {"hazard": hazard})
    if hazard:
        os._exit(0)
    sys.stdout.flush()
    sys.stderr.flush()
    gc.freeze()  # or each fork's first collection would copy every page

    request = Forker(control, _fork).fork_on_request()

    _separate(request, roots, plan)
    os.chdir(plan.workdir)
    if plan.is_warm:
        libraries.reseed()
        command.run()
    else:
        _, *trial = request.descriptors
        for descriptor in trial:
            os.set_inheritable(descriptor, True)
        os.execve(plan.python, [plan.python, *command.flags, *calling("episode", *trial)], plan.variables)


def _fork(_: Request) -> int:
    kernel.unshare(kernel.NEW_PIDS)
    return os.fork()


def _separate(request: Request, roots: EpisodeRoots, plan: Plan) -> None:
    output = request.descriptors[0]
    os.dup2(output, 1)
    os.dup2(output, 2)
    kernel.unshare(kernel.NEW_MOUNTS | kernel.NEW_IPC | kernel.NEW_NETWORK)
    roots.enter_new()
    handed = [os.open("/proc/self/ns/net", os.O_RDONLY), *network.set_up(plan.barred)]
    tell(request.channel, {}, handed)
    for descriptor in (output, request.channel, *handed):
        os.close(descriptor)
    kernel.make_read_only("/proc")  # the host's root needs no capability to change the kernel's settings there
    kernel.drop_capabilities()
