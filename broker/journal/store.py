"""The journal's format, and every statement that reads or writes it.

One table holds one `Event` message a row, numbered by `seq`. A row's *boundary*, stored in the column `mark`, says
whether the event is its episode's seed, its end or neither. Only those two are indexed, so the calls between them are
cheap to write. SQLite uses that index only for a query that repeats its condition, as in `mark > 0 AND mark = ...`.

A second table holds the events' texts, so that transcripts can be forgotten before their episodes, and are not read at
a restart. A row has those of a run of events, as a JSON list of each one's number and texts. Its `seq` is the last of
those numbers, and its `upto` a running total of bytes. A file need not have that table, and a release that does not
know it can still use the file.

A group of events is one INSERT, so a commit is a single call into SQLite and gives up the GIL once. A file that cannot
be understood is reported and never changed. Events are numbered without gaps, and only the oldest are ever removed.
"""

import bisect
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import orjson
from google.protobuf.message import DecodeError

from broker.episodes import MIB, BrokerError, Texts
from broker.journal.count import Count, read_count
from broker.journal.file import FILE_NAME, LOG_NAME, Damaged, connect, explained
from broker.wire import broker_pb2 as pb

FORMAT = 1
OTHER = 0
SEED = 1
END = 2
COLUMNS = 3

_BOUNDARIES: dict[str | None, int] = {"seeded": SEED, "ended": END}
_APPLICATION_ID = int.from_bytes(b"EpBr")
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE events (seq INTEGER PRIMARY KEY, episode TEXT NOT NULL, mark INTEGER NOT NULL, event BLOB NOT NULL);
    CREATE INDEX marks ON events (episode, mark) WHERE mark > 0;
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
_TEXTS = "CREATE TABLE IF NOT EXISTS texts (seq INTEGER PRIMARY KEY, upto INTEGER NOT NULL, texts BLOB NOT NULL)"
_NEWEST_UPTO = "SELECT upto FROM texts ORDER BY seq DESC LIMIT 1"
_BAD_INDEX = "its index does not match its events"
_ROWS_PER_INSERT = 250
_TEXTS_PER_ROW = 32
_ROWS_PER_PRUNE = 20_000
_TEXT_BYTES_PER_PRUNE = 4 * MIB
"""Commits wait meanwhile."""
_ROWS_PER_PAGE = 1000
_STEPS_BETWEEN_ASKING = 100_000


OpenEpisodes = dict[str, tuple[int, list[pb.Event]]]
"""The place of the seed and the events of each episode that has not ended, in the order of their seeds."""


def boundary_of(event: pb.Event) -> int:
    return _BOUNDARIES.get(event.WhichOneof("kind"), OTHER)


class Entry(NamedTuple):
    """An episode's seed, and its end if it has one."""

    episode: str
    first: pb.Event
    last: pb.Event | None


class Store:
    """One connection. Use it from one thread at a time."""

    def __init__(self, folder: Path, *, writable: bool = False) -> None:
        path = folder / FILE_NAME
        self.path = path
        self._upto: int | None = None
        """Of the last texts that it added."""
        with explained(path), contextlib.ExitStack() as stack:
            if writable:
                self._count = stack.enter_context(contextlib.closing(Count(folder)))
                path.touch(mode=0o600)
            elif not path.is_file():
                raise BrokerError(f"there is no journal in {folder}. Give the --state-dir that the broker was given.")
            elif not path.stat().st_size:  # SQLite would delete its log
                raise Damaged(path, "it is empty")
            self._db = stack.enter_context(contextlib.closing(connect(path, writable)))
            self._check_format(writable)
            if writable:
                self._count.write(self.last_seq())
                stack.callback(self._count.remove)
            self._opened = stack.pop_all()
        self._files = [file for file in (path, folder / LOG_NAME) if os.path.exists(file)]

    def close(self) -> None:
        self._opened.close()

    def check_count(self) -> None:
        """Raises `Damaged` if its last events are gone."""
        with explained(self.path):
            missing = (read_count(self.path.parent) or 0) - self.last_seq()  # in this order, in case it is in use
        if missing > 0:
            raise Damaged(self.path, f"its last {missing} events are missing")

    def check_pages(self, is_cancelled: Callable[[], bool] = lambda: False) -> None:
        """Reads the whole file, and raises `Damaged` for a bad page."""
        self._db.set_progress_handler(is_cancelled, _STEPS_BETWEEN_ASKING)
        with explained(self.path):
            [(finding,)] = self._db.execute("PRAGMA quick_check(1)").fetchall()
        if finding != "ok":
            raise Damaged(self.path, finding.splitlines()[-1])

    def check_in_place(self) -> None:
        """SQLite goes on writing to a file that was removed, which no later run can read."""
        for file in self._files:
            if not os.path.exists(file):
                raise BrokerError(f"{file} was removed. Restart the broker to begin a new journal.")

    def _check_format(self, writable: bool) -> None:
        if not self._value("SELECT count(*) FROM sqlite_master"):
            if not writable:
                raise Damaged(self.path, "it is empty")
            self._db.executescript(f"PRAGMA journal_mode = WAL; {_SCHEMA}")
        if self._value("PRAGMA application_id") != _APPLICATION_ID:
            raise BrokerError(f"{self.path} is some other program's database. Move it, or choose another --state-dir.")
        found = self._value("PRAGMA user_version")
        if found > FORMAT:
            raise BrokerError(
                f"the journal {self.path} has format {found}, and this release reads up to format {FORMAT}. "
                "Upgrade episode-broker, or choose another --state-dir."
            )
        self._db.execute("PRAGMA synchronous = NORMAL")

    def append(self, values: Sequence[str | int | bytes]) -> None:
        """Adds events, given as one flat list of episode, boundary and event."""
        with explained(self.path):
            self._insert("events (episode, mark, event)", values)
            self._count.add(len(values) // COLUMNS)

    def append_texts(self, texts: Sequence[tuple[int, Texts]]) -> None:
        """Each with the number of its event, in order."""
        with explained(self.path):
            if self._upto is None:  # not when it is opened, since a file that is refused must stay as it is
                self._db.execute(_TEXTS)
                self._upto = self._value(f"SELECT coalesce(({_NEWEST_UPTO}), 0)")
            values: list[int | bytes] = []
            for start in range(0, len(texts), _TEXTS_PER_ROW):
                run = texts[start : start + _TEXTS_PER_ROW]
                last_seq, _ = run[-1]
                written = orjson.dumps(run)
                self._upto += len(written)
                values += (last_seq, self._upto, written)
            self._insert("texts (seq, upto, texts)", values)

    def _insert(self, table: str, values: Sequence[str | int | bytes]) -> None:
        size = _ROWS_PER_INSERT * COLUMNS
        for start in range(0, len(values), size):
            part = values[start : start + size]
            self._db.execute(_insert_statement(table, len(part) // COLUMNS), part)

    def prune(self, max_bytes: int, cutoff: float, keep_from: int) -> bool:
        """Forgets some of what is oldest, if past a bound. Returns whether it forgot anything.

        Past `max_bytes`, texts go while they take over half of that. No event goes from `keep_from` on.
        """
        with explained(self.path):
            first = self.first_seq()
            pages = self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count")
            is_too_large = pages * self._value("PRAGMA page_size") > max_bytes
            # The last event stays, so that numbering goes on from it.
            stop = min(first + _ROWS_PER_PRUNE, keep_from, self.last_seq())
            if is_too_large:
                a_tenth = 1 + (self.last_seq() - first) // 10
                stop = min(stop, first + a_tenth)
            else:
                stop = self._first_since(cutoff, before=stop)

            portion = min(_TEXT_BYTES_PER_PRUNE, max_bytes // 20)
            if self._has_texts():
                texts_go_first = is_too_large and (stop <= first or self._text_bytes() > max_bytes / 2)
                if self._forget_texts(portion, before=self.last_seq() + 1 if texts_go_first else stop):
                    return True
            return stop > first and self._db.execute("DELETE FROM events WHERE seq < ?", [stop]).rowcount > 0

    def _has_texts(self) -> bool:
        return bool(self._value("SELECT count(*) FROM sqlite_master WHERE name = 'texts'"))

    def _text_bytes(self) -> int:
        before_oldest = "SELECT upto - length(texts) FROM texts ORDER BY seq LIMIT 1"
        return self._value(f"SELECT coalesce(({_NEWEST_UPTO}) - ({before_oldest}), 0)")

    def _forget_texts(self, portion: int, before: int) -> bool:
        """The oldest, up to about `portion` bytes."""
        oldest = "SELECT upto FROM texts ORDER BY seq LIMIT 1"
        first_kept = f"SELECT seq FROM texts WHERE seq < :before AND upto > ({oldest}) + :portion ORDER BY seq LIMIT 1"
        statement = f"DELETE FROM texts WHERE seq < coalesce(({first_kept}), :before)"
        return self._db.execute(statement, {"portion": portion, "before": before}).rowcount > 0

    def _first_since(self, cutoff: float, before: int) -> int:
        """The number of the first event at or after `cutoff`, and at most `before`."""
        with contextlib.closing(self._db.execute("SELECT seq, event FROM events WHERE seq < ?", [before])) as rows:
            return next((seq for seq, event in rows if _parsed(event).at >= cutoff), before)

    def first_seq(self) -> int:
        with explained(self.path):
            return self._value("SELECT coalesce(min(seq), 0) FROM events")

    def last_seq_before(self, time: float) -> int:
        def time_of(seq: int) -> float:
            rows = self._db.execute("SELECT event FROM events WHERE seq >= ? LIMIT 1", [seq]).fetchall()
            return _parsed(rows[0][0]).at

        with explained(self.path):
            return bisect.bisect_left(range(1, self.last_seq() + 1), time, key=time_of)

    def last_seq(self) -> int:
        with explained(self.path):
            return self._value("SELECT coalesce(max(seq), 0) FROM events")

    def verdict(self, episode: str) -> pb.Verdict | None:
        with explained(self.path):
            query = (
                f"SELECT event FROM events WHERE episode = ? AND mark > 0 AND mark = {END} ORDER BY seq DESC LIMIT 1"
            )
            rows = self._db.execute(query, [episode]).fetchall()
            return _parsed(rows[0][0]).ended if rows else None

    def open_episodes(self) -> OpenEpisodes:
        with explained(self.path):
            seeds = self._db.execute(
                f"SELECT episode, seq FROM events s INDEXED BY marks WHERE mark > 0 AND mark = {SEED} "
                "AND NOT EXISTS (SELECT 1 FROM events e WHERE e.episode = s.episode "
                f"AND e.mark > 0 AND e.mark = {END} AND e.seq > s.seq) ORDER BY seq"
            ).fetchall()
            found: OpenEpisodes = {episode: (seq, []) for episode, seq in seeds}
            if not seeds:
                return found
            if not all(isinstance(seq, int) for _, seq in seeds):
                raise Damaged(self.path, _BAD_INDEX)
            _, earliest = seeds[0]
            rows = self._db.execute("SELECT seq, episode, event FROM events WHERE seq >= ?", [earliest])
            for expected, (seq, episode, event) in enumerate(rows, earliest):
                if seq != expected:
                    raise Damaged(self.path, f"event {expected} is missing")
                if episode in found:
                    seed_seq, events = found[episode]
                    if seq >= seed_seq:
                        events.append(_parsed(event))
            if not all(_is_open(events) for _, events in found.values()):
                raise Damaged(self.path, _BAD_INDEX)
            return found

    def timeline(self, episode: str) -> list[pb.Event]:
        """The episode's events, each with its texts if they are still kept."""
        with explained(self.path):
            query = "SELECT seq, mark FROM events WHERE episode = ? AND mark > 0 ORDER BY seq"
            boundaries = self._db.execute(query, [episode]).fetchall()
            if not boundaries:
                return []
            first, _ = boundaries[0]
            last, last_boundary = boundaries[-1]
            if last_boundary != END:
                last = self.last_seq()
            query = "SELECT seq, event FROM events WHERE seq BETWEEN ? AND ? AND episode = ?"
            events = {seq: _parsed(event) for seq, event in self._db.execute(query, [first, last, episode])}
            if self._has_texts():
                self._add_texts(events)
            return list(events.values())

    def _add_texts(self, events: dict[int, pb.Event]) -> None:
        query = "SELECT seq, texts FROM texts WHERE seq >= ? ORDER BY seq LIMIT 1"
        read_up_to = 0
        for seq in events:
            if seq <= read_up_to:
                continue
            rows = self._db.execute(query, [seq]).fetchall()
            if not rows:
                return
            read_up_to, run = rows[0]
            for number, texts in orjson.loads(run):
                if number in events:
                    events[number].texts.CopyFrom(pb.Texts(**texts))

    def entries(self, since: float) -> Iterator[Entry]:
        """Of the episodes that were seeded since that time, newest first."""
        # In pages, so that a slow reader never keeps the write-ahead log from being recycled.
        query = (
            "SELECT seq, episode, mark, event FROM events NOT INDEXED "
            f"WHERE seq < ? AND mark > 0 ORDER BY seq DESC LIMIT {_ROWS_PER_PAGE}"
        )
        ends: dict[str, pb.Event] = {}
        before = self.last_seq() + 1
        with explained(self.path):
            while rows := self._db.execute(query, [before]).fetchall():
                before = rows[-1][0]
                for _, episode, boundary, stored in rows:
                    event = _parsed(stored)
                    if event.at < since:
                        return
                    if boundary == END:
                        ends[episode] = event
                    else:
                        yield Entry(episode, event, ends.pop(episode, None))

    def entry(self, seq: int) -> Entry | None:
        """By the number of its seed. None if it has been forgotten."""
        query = (
            "SELECT s.episode, s.event, e.event FROM events s LEFT JOIN events e INDEXED BY marks "
            f"ON e.episode = s.episode AND e.mark > 0 AND e.mark = {END} AND e.seq > s.seq "
            "WHERE s.seq = ? ORDER BY e.seq LIMIT 1"
        )
        with explained(self.path):
            for episode, first, last in self._db.execute(query, [seq]).fetchall():
                return Entry(episode, _parsed(first), None if last is None else _parsed(last))
        return None

    def boundaries(self, after: int) -> Iterator[list[tuple[int, str, int, pb.Event]]]:
        """The number, episode, boundary and event of each later seed and end, oldest first, in pages."""
        query = (
            "SELECT seq, episode, mark, event FROM events NOT INDEXED "
            f"WHERE seq > ? AND seq <= ? AND mark > 0 ORDER BY seq LIMIT {_ROWS_PER_PAGE}"
        )
        last = self.last_seq()  # or a slow reader of a busy journal would never end
        with explained(self.path):
            while rows := self._db.execute(query, [after, last]).fetchall():
                after = rows[-1][0]
                yield [(seq, episode, boundary, _parsed(stored)) for seq, episode, boundary, stored in rows]

    def _value(self, query: str) -> int:
        return int(self._db.execute(query).fetchall()[0][0])


def _is_open(events: Sequence[pb.Event]) -> bool:
    boundaries = list(map(boundary_of, events))
    return boundaries[:1] == [SEED] and END not in boundaries


def _parsed(stored: object) -> pb.Event:
    if not isinstance(stored, bytes):
        raise DecodeError("a row holds no event")
    return pb.Event.FromString(stored)


@functools.cache
def _insert_statement(table: str, rows: int) -> str:
    return f"INSERT INTO {table} VALUES " + ",".join(["(?,?,?)"] * rows)
