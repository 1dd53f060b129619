"""What an import may leave behind that forks would share, or lose. Any of it means that episodes start afresh."""

from __future__ import annotations

import contextlib
import gc
import os
from pathlib import Path

from .root import IMAGE_ALONE

_HARMLESS_THREAD = "jemalloc_bg_thd"
"""The allocator's, in pyarrow and so in pandas. It only gives memory back, and the allocator is ready for forks."""


class Hazards:
    """Made before the imports, to compare with."""

    def __init__(self) -> None:
        self._descriptors = _descriptors()
        self._files = _files()

    def find(self) -> str:
        gc.collect()  # which closes files that were dropped
        _fork_once()
        opened = _descriptors() - self._descriptors
        written = _files() ^ self._files
        if _count_threads() > 1:
            left = "a thread running"
        elif {name for name in os.listdir("/proc") if name.isdigit()} - {"1", str(os.getpid())}:
            left = "a process running"
        elif opened:
            left = f"{min(opened)[1]} open"
        elif written:
            left = f"{min(written)[0]} changed"
        elif " rw-s " in Path("/proc/self/maps").read_text():
            left = "shared memory mapped"
        else:
            return ""
        return f"importing its libraries leaves {left}"


def _fork_once() -> None:
    """A library that is ready for forks, such as NumPy's OpenBLAS, ends its threads at the first."""
    child = os.fork()
    if child == 0:
        os._exit(0)
    with contextlib.suppress(ChildProcessError):  # a library may have had the kernel reap children
        os.waitpid(child, 0)


def _count_threads() -> int:
    names = [name.read_text().strip() for name in Path("/proc/self/task").glob("*/comm")]
    return len(names) - names.count(_HARMLESS_THREAD)


def _descriptors() -> set[tuple[str, str]]:
    links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    return {(link, os.readlink(link)) for link in links if os.path.lexists(link)}


def _files() -> set[tuple[str, int]]:
    """Each path, and when a file was last changed."""
    found = set()
    for folder, folders, files in os.walk(IMAGE_ALONE):
        inside = folder.removeprefix(IMAGE_ALONE)
        found.update({(f"{inside}/{name}", 0) for name in folders})
        found.update({(f"{inside}/{name}", os.lstat(f"{folder}/{name}").st_ctime_ns) for name in files})
    return found
