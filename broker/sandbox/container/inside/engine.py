"""Starts sandboxes, and runs what the worker asks for in them. The worker holds their descriptors."""

import errno
import gc
import os
import sys

from ...linux import kernel, seccomp
from ...linux.forker import Forker, Request, tell, tell_error
from . import commands, files, start

_OUTSIDE = {"start": start.start, "copy": files.copy_changes}
_INSIDE = {"run": commands.run, "open": commands.open_file, "end_groups": commands.end_groups, "put": files.put}
_JOBS = _OUTSIDE | _INSIDE


def main() -> None:
    """Its working folder holds a folder for each sandbox."""
    control = int(sys.argv[-1])
    os.set_inheritable(control, False)
    kernel.prepare_descriptors()
    os.waitpid(_remove(*os.listdir()), 0)  # an earlier engine's, whose process ids mean nothing here
    kernel.unshare(kernel.NEW_NETWORK)
    if (watching := os.fork()) == 0:
        os.close(control)
        from . import watcher  # here, since every module that the engine has makes its forks slower

        watcher.main()
    if (serving := os.fork()) == 0:
        _serve(control)
    os.close(control)
    while os.wait()[0] not in (watching, serving):
        pass


def _serve(control: int) -> None:
    seccomp.answer(seccomp.FALLOCATE, errno.EOPNOTSUPP)  # or a command could fill the disk before the watcher looks
    gc.freeze()  # or a fork's collection would copy every page
    tell(control, {})
    request = Forker(control, _fork).fork_on_request()
    try:
        _JOBS[request.message["do"]](request)
    except OSError as error:
        tell_error(request.channel, error)
        os._exit(1)
    os._exit(0)


def _fork(request: Request) -> int:
    match request.message:
        case {"do": "remove", "name": name}:
            return _remove(name)
        case {"do": job} if job in _INSIDE:
            kernel.enter(request.descriptors[0], kernel.NEW_PIDS)
    return os.fork()


def _remove(*names: str) -> int:
    return os.posix_spawnp("rm", ["rm", "-rf", "--", *names], {})
