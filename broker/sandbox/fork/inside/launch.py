"""Separates a template from the host, then starts it. None of the image's code runs until that is done.

Each process here dies with its parent and ends with its child, so a template never outlives its worker.
"""

from __future__ import annotations

import os
import signal
import sys

from ...linux import kernel
from ...linux.forker import tell_error
from .command import Command
from .plan import Plan, calling
from .root import enter_image


def main() -> None:
    """Takes the plan as its input. The image's root is built over the working folder, unseen by the host."""
    control = int(sys.argv[-1])
    plan = Plan.parse(sys.stdin.read())
    kernel.prepare_descriptors()
    os.umask(0o022)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # whatever started the worker may have ignored or blocked it
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        _become_root_of_new_namespaces()
        kernel.continue_in_a_child()
        enter_image(plan, os.getcwd())
    except OSError as error:
        tell_error(control, error)
        sys.exit(1)
    # Every server is process 1. OpenSSL and others notice a fork by the id, so the template must have another.
    kernel.continue_in_a_child()
    os.chdir(plan.workdir)
    flags = Command(plan.arguments).flags
    os.execve(plan.python, [plan.python, *flags, *calling("forker", control)], plan.variables)


def _become_root_of_new_namespaces() -> None:
    user = os.geteuid()
    group = os.getegid()
    kernel.unshare(kernel.NEW_USERS | kernel.NEW_MOUNTS | kernel.NEW_PIDS | kernel.NEW_IPC | kernel.NEW_NETWORK)
    kernel.write("/proc/self/setgroups", "deny")
    kernel.write("/proc/self/uid_map", f"0 {user} 1")
    kernel.write("/proc/self/gid_map", f"0 {group} 1")
    kernel.die_with_parent()
