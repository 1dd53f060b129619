"""Runs its arguments as root of the images' user namespace. All that they start ends with them, and with the caller.

If the host forbids that, its last line of output is the error, as JSON.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from ...linux import kernel
from . import ids


def calling(module: str) -> list[str]:
    """The command that runs `main` of one of these modules, in a Python that has imported next to nothing."""
    path = f"import sys; sys.path.append({str(Path(__file__).parents[3])!r})"
    return [
        sys.executable,
        "-ISB",
        "-Xutf8",
        "-c",
        f"{path}; from sandbox.container.inside.{module} import main; main()",
    ]


def as_images_root(*command: str) -> list[str]:
    return [*calling("launch"), *command]


def main() -> None:
    os.umask(0o022)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)  # whatever started the worker may have ignored or blocked it
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        _become_root()
        kernel.die_with_parent()
        kernel.unshare(kernel.NEW_MOUNTS | kernel.NEW_PIDS)
        kernel.continue_in_a_child()
        kernel.mount("", "/", flags=kernel.RECURSIVE | kernel.PRIVATE)
        kernel.mount("proc", "/proc", "proc", os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        os.execvp(sys.argv[1], sys.argv[1:])
    except OSError as error:
        _fail(error)


def _become_root() -> None:
    """Only a process outside the new namespace may say what its ids mean."""
    has_groups = ids.has_several_users()
    unshared, tell_unshared = os.pipe()
    mapper = os.fork()
    if mapper == 0:
        os.close(tell_unshared)
        if os.read(unshared, 1):
            try:
                ids.map_to_host(os.getppid())
            except subprocess.CalledProcessError as error:
                _fail(OSError(f"{error.cmd[0]} refuses this user's subordinate ids"))
        os._exit(0)
    kernel.unshare(kernel.NEW_USERS)
    os.write(tell_unshared, b"!")
    _, status = os.waitpid(mapper, 0)
    if status:
        sys.exit(1)
    if has_groups and os.getuid():  # the host's root, whose groups no episode may have
        os.setgroups([])
    os.setgid(0)
    os.setuid(0)


def _fail(error: OSError) -> None:
    print(json.dumps({"errno": error.errno, "error": str(error)}), flush=True)
    os._exit(1)
