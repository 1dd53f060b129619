"""The journal as SQLite's files: how they are opened, and what each failure to use them means."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import orjson
from google.protobuf.message import DecodeError

from broker.console.disks import NO_ROOM, is_full
from broker.console.text import printable
from broker.episodes import BrokerError

FILE_NAME = "journal.sqlite"
LOG_NAME = f"{FILE_NAME}-wal"
LOG_INDEX_NAME = f"{FILE_NAME}-shm"

_FAILED_WRITES = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "SQLITE_IOERR_SHMOPEN")
_CACHED_STATEMENTS = 500
"""Each size of a group of events has its own."""


class NoRoom(BrokerError):
    """The file may be sound, but its disk takes no more."""


class Damaged(BrokerError):
    """The file does not hold what was written to it."""

    def __init__(self, path: Path, cause: str) -> None:
        self.cause = printable(cause)
        super().__init__(f"the journal {path} is damaged: {self.cause}. `sqlite3 FILE .recover` may save some of it.")


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (DecodeError, orjson.JSONDecodeError, UnicodeDecodeError) as error:
        raise Damaged(path, str(error)) from None
    except (sqlite3.Error, OSError) as error:
        if _is_damage(error):
            raise Damaged(path, str(error)) from None
        if _is_for_lack_of_room(path, error):
            fix = "Free some space, or choose another --state-dir."
            raise NoRoom(f"cannot use the journal {path}: {error}. {fix}") from None
        fix = "Check its disk and its permissions, or choose another --state-dir."
        raise BrokerError(f"cannot use the journal {path}: {error}. {fix}") from None


def _is_damage(error: sqlite3.Error | OSError) -> bool:
    if isinstance(error, sqlite3.OperationalError):
        # A spoilt header or schema is a plain error to SQLite. Text that is not UTF-8 is Python's, and has no name.
        return _name_of(error) in ("SQLITE_ERROR", "")
    return _name_of(error).startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def _is_for_lack_of_room(path: Path, error: sqlite3.Error | OSError) -> bool:
    if isinstance(error, OSError):
        return error.errno in NO_ROOM
    # A quota is only a failed write to SQLite, and a lack of inodes a file that it cannot open.
    return _name_of(error) in _FAILED_WRITES or is_full(path.parent)


def _name_of(error: Exception) -> str:
    return getattr(error, "sqlite_errorname", "")


def connect(path: Path, writable: bool) -> sqlite3.Connection:
    """Even to read, SQLite makes a log and its index. An archive may lack them, and have no place for them."""
    folder = path.parent
    is_archive = not (writable or os.access(folder, os.W_OK))
    has_log = (folder / LOG_NAME).exists()
    lacks_index = is_archive and has_log and not (folder / LOG_INDEX_NAME).exists()
    query = "mode=rw" if writable else "mode=ro"
    if is_archive and not has_log:
        query += "&immutable=1"
    elif lacks_index:
        query += "&vfs=unix-none"  # which takes no locks
    db = sqlite3.connect(
        f"{path.absolute().as_uri()}?{query}",
        uri=True,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=_CACHED_STATEMENTS,
    )
    if lacks_index:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")  # which keeps the index in memory
    return db
