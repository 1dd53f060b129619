"""The temporary folder of the socket that a broker's own workers dial. It lasts while a broker or a worker needs it.

A broker holds a shared lock on it. One that leaves workers behind also leaves a janitor, this module as a process,
which waits for their end and cleans up after them, in case no next broker comes.
"""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from broker.console.disks import is_private, remove_empty_spares
from broker.workers.scratch import Scratch, is_alive

_JANITOR_INTERVAL = 0.5


@contextlib.contextmanager
def locked(folder: Path, operation: int = fcntl.LOCK_SH) -> Iterator[bool]:
    """Yields whether the folder is there, private and locked."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            if is_private(folder):  # another user could hold the lock of any other for ever
                fcntl.flock(descriptor, operation)
            is_locked = is_private(folder)
        except (OSError, ValueError):
            is_locked = False
        yield is_locked


def release(folder: Path, workers: Path) -> None:
    """For a broker that ends. `workers` is the root of its workers' folders."""
    left = [str(each.folder) for each in _running_in(workers)]
    if not left:
        shutil.rmtree(folder, ignore_errors=True)
        remove_empty_spares(workers)
        return
    quiet = subprocess.DEVNULL
    janitor = [sys.executable, "-P", "-m", __name__, str(folder), str(workers), *left]
    with contextlib.suppress(OSError):  # the next broker cleans up too
        subprocess.Popen(janitor, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)


def _running_in(workers: Path) -> list[Scratch]:
    return [each for each in Scratch.all_in(workers) if each.owner()]


def _janitor() -> None:
    folder, workers, *left = map(Path, sys.argv[1:])
    owners = {scratch: scratch.owner() for scratch in map(Scratch, left)}
    while any(owner and is_alive(owner.process) for owner in owners.values()):
        time.sleep(_JANITOR_INTERVAL)
    with locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as has_no_broker:
        if has_no_broker:
            for scratch in owners:
                scratch.reap()
            if not _running_in(workers):  # else a later broker has left some, and its own janitor
                release(folder, workers)


if __name__ == "__main__":
    _janitor()
