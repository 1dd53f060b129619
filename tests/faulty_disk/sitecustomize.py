"""A failing disk under one folder, for every Python process that has this file's folder on its PYTHONPATH.

FAULTY_DISK names the folder. A file beside it, whose name adds `.fault`, holds the fault: `bytes`, `inodes` or
`read-only`. A real one would need a mount, and so root. SQLite's own writes pass it by.
"""

import contextlib
import errno
import os
import sys

DISK = os.environ["FAULTY_DISK"]
_statvfs = os.statvfs
_access = os.access


def fault_at(path):
    if isinstance(path, int) or not f"{os.fsdecode(path)}/".startswith(f"{DISK}/"):
        return None
    with contextlib.suppress(FileNotFoundError), open(f"{DISK}.fault") as switch:
        return switch.read()


def refuse_writes(event, arguments):
    if event == "open":
        path, mode, flags = arguments
        if not flags & (os.O_WRONLY | os.O_RDWR):
            return
        needs = {"bytes"} if mode and "w" in mode else set()
    elif event == "os.mkdir":
        path = arguments[0]
        needs = set()
    elif event in ("os.rename", "os.remove", "os.rmdir", "os.utime"):
        if fault_at(arguments[0]) == "read-only":
            fail(errno.EROFS, arguments[0])
        return
    else:
        return
    fault = fault_at(path)
    if fault and not os.path.lexists(path):
        needs.add("inodes")
    if fault == "read-only":
        fail(errno.EROFS, path)
    if fault in needs:
        fail(errno.ENOSPC, path)


def fail(number, path):
    raise OSError(number, os.strerror(number), os.fsdecode(path))


def statvfs(path):
    fault = fault_at(path)
    if not fault:
        return _statvfs(path)
    size = 1 << 30
    free_blocks = 0 if fault == "bytes" else size
    free_inodes = 0 if fault == "inodes" else size
    return os.statvfs_result([4096, 4096, size, free_blocks, free_blocks, size, free_inodes, free_inodes, 0, 255])


def access(path, mode, **options):
    is_refused = mode & os.W_OK and fault_at(path) == "read-only"
    return not is_refused and _access(path, mode, **options)


sys.addaudithook(refuse_writes)
os.statvfs = statvfs
os.access = access
