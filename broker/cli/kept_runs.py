"""The state folders, with their journals, that an exported server's or `eval`'s own broker leaves: one for each run.

No two runs meet in a folder, even on nodes with a shared home. Locks may not reach between such nodes, so a broker
touches its folder to show that it is in use.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
import time
from pathlib import Path
from typing import NoReturn

from broker.episodes import MIB
from broker.settings.options import state_home

FIELD = "broker_run"
"""Of a rollout that `eval` has written: the name of its run."""

_DAY = 86400
KEPT_AGE = 30 * _DAY
KEPT_BYTES = 8192 * MIB
"""For the journals of all runs together."""
_SURELY_ENDED = _DAY
"""Seconds without a touch. A job may be suspended for hours, and clocks may differ."""
_TOUCH_INTERVAL = 3600


def new_name(prefix: str) -> str:
    return f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


def folder_of(run: str) -> Path:
    return state_home() / "exported-servers" / run


def create(folder: Path) -> None:
    """Raises `OSError` where a broker could not start: a home may be read-only, or on a disk without locks."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder.parent) as probe:
        fcntl.flock(probe, fcntl.LOCK_EX)
    folder.mkdir(mode=0o700)


def tend(folder: Path) -> NoReturn:
    """For as long as its broker runs."""
    while True:
        with contextlib.suppress(OSError):
            os.utime(folder)
        forget_oldest(folder.parent, time.time())
        time.sleep(_TOUCH_INTERVAL)


def forget_oldest(runs: Path, now: float) -> None:
    kept_bytes = 0
    for touched, size, folder in sorted(_measured(runs), reverse=True):
        kept_bytes += size
        age = now - touched
        if age > KEPT_AGE or (kept_bytes > KEPT_BYTES and age > _SURELY_ENDED):
            shutil.rmtree(folder, ignore_errors=True)


def _measured(runs: Path) -> list[tuple[float, int, Path]]:
    """When each was last touched, and the size of its journal's files."""
    found = []
    for folder in runs.glob("*"):
        with contextlib.suppress(OSError):  # another broker may be removing it
            size = sum(file.stat().st_size for file in folder.iterdir())
            found.append((folder.stat().st_mtime, size, folder))
    return found
