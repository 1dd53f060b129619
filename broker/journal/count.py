"""How many events a journal has been given, in a file beside it for as long as it is open.

SQLite takes a write-ahead log that is spoilt, cut short or gone for one whose last commits were never made, and says
nothing. The count is written after each commit, so a journal with fewer events than its count has lost some.
"""

import contextlib
import os
from pathlib import Path

COUNT_NAME = "journal.count"
_BYTES = 8


class Count:
    def __init__(self, folder: Path) -> None:
        self._path = folder / COUNT_NAME
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._events = 0

    def write(self, events: int) -> None:
        os.pwrite(self._descriptor, events.to_bytes(_BYTES), 0)
        self._events = events

    def add(self, events: int) -> None:
        self.write(self._events + events)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    def close(self) -> None:
        os.close(self._descriptor)


def read_count(folder: Path) -> int | None:
    try:
        return int.from_bytes((folder / COUNT_NAME).read_bytes())
    except FileNotFoundError:
        return None
