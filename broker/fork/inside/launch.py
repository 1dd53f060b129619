"""Separates a template from the host, then starts it. None of the image's code runs until that is done.

Each process here dies with its parent and ends with its child, so a template never outlives its worker.
"""

from __future__ import annotations

import json
import os
import resource
import signal
import sys
from pathlib import Path

from . import kernel
from .command import Command
from .plan import Plan, calling
from .root import enter_image


def main() -> None:
    """Takes the plan as its input. The image's root is built over the working folder, unseen by the host."""
    plan = Plan.parse(sys.stdin.read())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.umask(0o022)
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # whatever started the worker may have ignored or blocked it
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        _become_root_of_new_namespaces()
        _continue_in_a_child()
        enter_image(plan, os.getcwd())
    except OSError as error:
        os.write(plan.control, json.dumps({"errno": error.errno, "error": str(error)[:500]}).encode())
        sys.exit(1)
    # Every server is process 1. OpenSSL and others notice a fork by the id, so the template must have another.
    _continue_in_a_child()
    os.chdir(plan.workdir)
    flags = Command(plan.arguments).flags
    os.execve(plan.python, [plan.python, *flags, *calling("forker")], plan.variables)


def _become_root_of_new_namespaces() -> None:
    user = os.geteuid()
    group = os.getegid()
    kernel.unshare(kernel.NEW_USERS | kernel.NEW_MOUNTS | kernel.NEW_PIDS | kernel.NEW_IPC)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    kernel.die_with_parent()


def _continue_in_a_child() -> None:
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        os._exit(0)
    kernel.die_with_parent()
