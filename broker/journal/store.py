"""The journal's file: its format, and every statement that reads or writes it.

One table holds one `Event` message a row, numbered by `seq`. A row's `mark` says whether the event is its episode's
seed, its end or any other. Only seeds and ends are indexed, so the calls between them are cheap to write. SQLite uses
that index only for a query that repeats its condition, which is why queries say `mark > 0 AND mark = ...`.

A group of events is one INSERT, so a commit is a single call into SQLite and gives up the GIL once. A file that cannot
be understood is reported and never changed.
"""

import contextlib
import functools
import itertools
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from broker.console.disks import NO_ROOM, is_full
from broker.episodes import BrokerError
from broker.wire import broker_pb2 as pb

FILE_NAME = "journal.sqlite"
FORMAT = 1
OTHER = 0
SEED = 1
END = 2
COLUMNS = 3

_APPLICATION_ID = int.from_bytes(b"EpBr")
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE events (seq INTEGER PRIMARY KEY, episode TEXT NOT NULL, mark INTEGER NOT NULL, event BLOB NOT NULL);
    CREATE INDEX marks ON events (episode, mark) WHERE mark > 0;
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
_FAILED_WRITES = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "SQLITE_IOERR_SHMOPEN")
_ROWS_PER_INSERT = 250
_ROWS_PER_PRUNE = 20_000
_ROWS_PER_PAGE = 500
_SHOWN_ARGUMENT_BYTES = 4096
_END_OF = f"SELECT {{}} FROM events e WHERE e.episode = s.episode AND e.mark > 0 AND e.mark = {END} AND e.seq > s.seq"
"""A subquery for the end that follows the seed `s`. Its `{}` is what to select."""


class NoRoom(BrokerError):
    """The file may be sound, but its disk takes no more."""


class Store:
    """One connection. Use it from one thread at a time."""

    def __init__(self, folder: Path, *, writable: bool = False) -> None:
        path = folder / FILE_NAME
        self.path = path
        if not (writable or os.path.isfile(path)):
            raise BrokerError(f"there is no journal in {folder}. Give the --state-dir that the broker was given.")
        with self.explained():
            if writable:
                path.touch(mode=0o600)
            self._db = sqlite3.connect(
                f"{path.absolute().as_uri()}?mode={'rw' if writable else 'ro'}",
                uri=True,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=2 * _ROWS_PER_INSERT,
            )
            try:
                self._check_format(writable)
            except BaseException:
                self._db.close()
                raise
        self._files = [file for file in (path, Path(f"{path}-wal")) if os.path.exists(file)]

    def close(self) -> None:
        self._db.close()

    def check_in_place(self) -> None:
        """SQLite goes on writing to a file that was removed, which no later run can read."""
        for file in self._files:
            if not os.path.exists(file):
                raise BrokerError(f"{file} was removed. Restart the broker to begin a new journal.")

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            fix = "Free some space, check the folder's permissions, or choose another --state-dir."
            kind = NoRoom if self._is_for_lack_of_room(error) else BrokerError
            raise kind(f"cannot use the journal {self.path}: {error}. {fix}") from None
        except (sqlite3.Error, DecodeError) as error:
            fix = "It is left as it is. Move it aside, or choose another --state-dir."
            raise BrokerError(f"cannot use the journal {self.path}: {error}. {fix}") from None

    def _is_for_lack_of_room(self, error: sqlite3.OperationalError | OSError) -> bool:
        if isinstance(error, OSError):
            return error.errno in NO_ROOM
        # A quota is only a failed write to SQLite, and a lack of inodes a file that it cannot open.
        return error.sqlite_errorname in _FAILED_WRITES or is_full(self.path.parent)

    def _check_format(self, writable: bool) -> None:
        if writable and not self._value("SELECT count(*) FROM sqlite_master"):
            self._db.executescript(f"PRAGMA journal_mode = WAL; {_SCHEMA}")
        if self._value("PRAGMA application_id") != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is some other program's database")
        found = self._value("PRAGMA user_version")
        if found > FORMAT:
            raise BrokerError(
                f"the journal {self.path} has format {found}, and this release reads up to format {FORMAT}. "
                "Upgrade episode-broker, or choose another --state-dir."
            )
        self._db.execute("PRAGMA synchronous = NORMAL")

    def append(self, values: Sequence[str | int | bytes]) -> None:
        """Adds rows, given as one flat list of episode, mark and event."""
        size = _ROWS_PER_INSERT * COLUMNS
        with self.explained():
            for start in range(0, len(values), size):
                part = values[start : start + size]
                self._db.execute(_insert(len(part) // COLUMNS), part)

    def prune(self, max_bytes: int, cutoff: float, keep_from: int) -> bool:
        """Forgets some of the oldest events before `keep_from`, if past a bound. Returns whether it forgot any."""
        with self.explained():
            first = self._value("SELECT coalesce(min(seq), 0) FROM events")
            pages = self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count")
            # The last event stays, so that numbering goes on from it.
            stop = min(first + _ROWS_PER_PRUNE, keep_from, self.last_seq())
            if pages * self._value("PRAGMA page_size") > max_bytes:
                a_tenth = 1 + (self.last_seq() - first) // 10
                stop = min(stop, first + a_tenth)
            else:
                stop = self._first_since(cutoff, before=stop)
            if stop <= first:
                return False
            return self._db.execute("DELETE FROM events WHERE seq < ?", [stop]).rowcount > 0

    def _first_since(self, cutoff: float, before: int) -> int:
        """The number of the first event at or after `cutoff`, and at most `before`."""
        with contextlib.closing(self._db.execute("SELECT seq, event FROM events WHERE seq < ?", [before])) as rows:
            return next((seq for seq, event in rows if pb.Event.FromString(event).at >= cutoff), before)

    def last_seq(self) -> int:
        with self.explained():
            return self._value("SELECT coalesce(max(seq), 0) FROM events")

    def verdict(self, episode: str) -> pb.Verdict | None:
        with self.explained():
            query = (
                f"SELECT event FROM events WHERE episode = ? AND mark > 0 AND mark = {END} ORDER BY seq DESC LIMIT 1"
            )
            rows = self._db.execute(query, [episode]).fetchall()
            return pb.Event.FromString(rows[0][0]).ended if rows else None

    def open_episodes(self) -> dict[str, tuple[int, list[pb.Event]]]:
        """The place of the seed and the events of each episode that has not ended, in the order of their seeds."""
        with self.explained():
            seeds = self._db.execute(
                f"SELECT episode, seq FROM events s INDEXED BY marks WHERE mark > 0 AND mark = {SEED} "
                f"AND NOT EXISTS ({_END_OF.format(1)}) ORDER BY seq"
            ).fetchall()
            found: dict[str, tuple[int, list[pb.Event]]] = {episode: (seq, []) for episode, seq in seeds}
            if not seeds:
                return found
            _, earliest = seeds[0]
            rows = self._db.execute("SELECT seq, episode, event FROM events WHERE seq >= ?", [earliest])
            for seq, episode, event in rows:
                if episode in found:
                    seed_seq, events = found[episode]
                    if seq >= seed_seq:
                        events.append(pb.Event.FromString(event))
            return found

    def episodes(self, query: pb.ListEpisodesRequest) -> Iterator[pb.ListEpisodesResponse]:
        with self.explained():
            found = self._timeline(query.episode) if query.episode else self._summaries(query)
            yield from itertools.islice(found, query.limit or None)

    def _timeline(self, episode: str) -> Iterator[pb.ListEpisodesResponse]:
        query = "SELECT seq, mark FROM events WHERE episode = ? AND mark > 0 ORDER BY seq"
        marks = self._db.execute(query, [episode]).fetchall()
        if not marks:
            return
        first, _ = marks[0]
        last, last_mark = marks[-1]
        if last_mark != END:
            last = self.last_seq()
        query = "SELECT event FROM events WHERE seq BETWEEN ? AND ? AND episode = ?"
        events = [_brief(event) for (event,) in self._db.execute(query, [first, last, episode])]
        yield pb.ListEpisodesResponse(episode=episode, events=events)

    def _summaries(self, query: pb.ListEpisodesRequest) -> Iterator[pb.ListEpisodesResponse]:
        # In pages, so that a slow reader never keeps the write-ahead log from being recycled.
        before = self.last_seq() + 1
        select = (
            f"SELECT seq, episode, event, ({_END_OF.format('e.event')}) FROM events s "
            f"WHERE seq < ? AND mark = {SEED} ORDER BY seq DESC LIMIT {_ROWS_PER_PAGE}"
        )
        while rows := self._db.execute(select, [before]).fetchall():
            before = rows[-1][0]
            for _, episode, *stored in rows:
                events = [_brief(event) for event in stored if event]
                seed = events[0].seeded.seed
                if events[0].at < query.since:
                    return
                wanted = query.bundle in ("", seed.bundle) and query.job in ("", seed.job)
                if wanted and (not query.failed or events[-1].ended.HasField("failure")):
                    yield pb.ListEpisodesResponse(episode=episode, events=events)

    def _value(self, query: str) -> int:
        return int(self._db.execute(query).fetchall()[0][0])


@functools.cache
def _insert(rows: int) -> str:
    return "INSERT INTO events (episode, mark, event) VALUES " + ",".join(["(?,?,?)"] * rows)


def _brief(stored: bytes) -> pb.Event:
    """An event without the bulk that only recovery needs."""
    event = pb.Event.FromString(stored)
    if event.HasField("seeded"):
        event.seeded.seed.task.row = b""
    elif event.HasField("called"):
        event.called.call.arguments = event.called.call.arguments[:_SHOWN_ARGUMENT_BYTES]
    elif event.HasField("ended"):
        event.ended.extra = b""
    return event
