"""The record that a journal has lost events: a file whose time is that of the loss.

It is made when the disk has just failed. So an inode is set aside for it, and a read-only disk's goes on another disk.
"""

import contextlib
import os
import time
from pathlib import Path

from broker.console.disks import make_spare, remove_empty_spares, spares_in_use, spares_of

GAP_FILE = "journal.gap"
_RESERVE = "reserve"


def prepare_for_gap(folder: Path) -> None:
    """Brings home a record that was left on another disk, and sets an inode aside for the next."""
    with contextlib.suppress(OSError):
        for spare in spares_in_use(folder):
            if (spare / GAP_FILE).exists():
                _stamp(folder / GAP_FILE, last_gap(folder))
                (spare / GAP_FILE).unlink()
        remove_empty_spares(folder)
        (folder / _RESERVE).touch(mode=0o600)


def record_gap(folder: Path) -> bool:
    """Returns whether any disk took the record."""
    now = time.time()
    with contextlib.suppress(OSError):
        (folder / _RESERVE).replace(folder / GAP_FILE)
    for place in (folder, *spares_of(folder)):
        with contextlib.suppress(OSError):
            if place != folder:
                make_spare(place)
            _stamp(place / GAP_FILE, now)
            return True
    return False


def last_gap(folder: Path) -> float:
    """0 if there has been none."""
    files = [place / GAP_FILE for place in (folder, *spares_in_use(folder))]
    return max((file.stat().st_mtime for file in files if os.path.exists(file)), default=0)


def _stamp(file: Path, when: float) -> None:
    file.touch(mode=0o600)
    os.utime(file, (when, when))  # the file system's own clock lags, and would vouch for the last seeds
