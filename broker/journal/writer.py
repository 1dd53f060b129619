"""Appending to the journal without making the event loop wait.

Events are committed in groups, on a thread. Whatever must not be said before an event is safe waits on its ticket;
the rest goes with the next group. Nothing waits for the texts of transcripts, so they follow their events in larger
groups. If a commit fails, the file is removed, or the disk is full from the start, the broker plays on without a
journal, and records the gap so that the next run does not trust the episodes that were open. `damage.py` says what
becomes of a damaged file.
"""

import asyncio
import bisect
import logging
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from operator import itemgetter
from pathlib import Path

import psutil

from broker.episodes import BrokerError, Texts
from broker.journal.damage import check_in_background, note_damage, take_over
from broker.journal.file import Damaged, NoRoom
from broker.journal.gap import last_gap, prepare_for_gap, record_gap
from broker.journal.store import END, SEED, Store, boundary_of
from broker.wire import broker_pb2 as pb

LINGER = 0.1
_PRUNE_INTERVAL = 2.0

log = logging.getLogger(__name__)


class Journal:
    """With no folder it keeps nothing, and everything is safe at once."""

    def __init__(self, folder: Path | None, max_bytes: int, max_age: float) -> None:
        self.folder = folder
        self.error = ""
        self._max_bytes = max_bytes
        self._max_age = max_age
        self._store: Store | None = None
        self._reader: Store | None = None
        self._writing = folder is not None
        self.latest = 0
        """The ticket of the last event that was appended."""
        self.safe = 0
        """The ticket of the last event that would survive a killed process."""
        self._values: list[str | int | bytes] = []
        self._texts: list[tuple[int, Texts]] = []
        """Each with its event's ticket."""
        self._texts_due_at = 0.0
        self._whole = 0
        """The ticket up to which the texts are in the file too."""
        self._open: dict[str, int] = {}
        """The ticket of each open episode's seed, oldest first."""
        self._left_open: dict[str, list[pb.Event]] = {}
        self._wake = asyncio.Event()
        self._committed = asyncio.Event()
        self._closing = False
        if folder:
            self._open_in(folder)

    def _open_in(self, folder: Path) -> None:
        prepare_for_gap(folder)
        try:
            found = take_over(folder)
            self._store = Store(folder, writable=True)
            self._reader = Store(folder)
            self.latest = self._store.last_seq()
            self.safe = self.latest
            self._whole = self.latest
            self._open = {episode: seq for episode, (seq, _) in found.items()}
            self._left_open = {episode: events for episode, (_, events) in found.items()}
        except NoRoom as error:
            self._stop(error)

    def do_without(self, cause: str) -> None:
        """Says, in the log and in the status, why there is no journal."""
        self.error = cause
        log.error("%s Playing on without a journal: open episodes will not survive a restart.", cause)

    def open_episodes(self) -> dict[str, list[pb.Event]]:
        """Those that the last run left open. Call it once: their events are not kept."""
        found, self._left_open = self._left_open, {}
        return found

    def whole_since(self) -> float:
        """The time since which no event can be missing: a power cut or a failed commit loses the last ones."""
        return max(psutil.boot_time(), last_gap(self.folder) if self.folder else 0)

    def verdict(self, episode: str) -> pb.Verdict | None:
        try:
            return self._reader.verdict(episode) if self._reader else None
        except BrokerError as error:
            self._stop(error)
            return None

    def append(self, episode: str, event: pb.Event, texts: Texts | None = None) -> int:
        """Returns the event's ticket."""
        if not self._writing:
            return self.latest
        event.at = time.time()
        self.latest += 1
        boundary = boundary_of(event)
        if boundary == SEED:
            self._open[episode] = self.latest
        elif boundary == END:
            self._open.pop(episode, None)
        self._values += (episode, boundary, event.SerializeToString())
        if texts:
            self._texts.append((self.latest, texts))
        return self.latest

    def nudge(self) -> None:
        """Starts a commit. Call when something waits for one, and every `LINGER` seconds."""
        self._wake.set()

    async def flush(self) -> None:
        """Returns when all that has been appended is in the file, with its texts."""
        ticket = self.latest
        while self._whole < ticket:
            self._texts_due_at = 0
            self.nudge()
            self._committed.clear()
            await self._committed.wait()

    async def flushed_folder(self) -> Path:
        """For a reader."""
        if self.folder is None:
            raise BrokerError("this broker keeps no journal. Start it without --no-journal.")
        await self.flush()
        return self.folder

    def close(self) -> None:
        """Makes `run` commit what is left and return."""
        self._closing = True
        self._wake.set()

    async def run(self, on_commit: Callable[[], None]) -> None:
        """`on_commit` is called from this task alone, whenever `safe` has moved."""
        if self._store is None or self._reader is None:
            return
        loop = asyncio.get_running_loop()
        prune_at = 0.0
        with (
            closing(self._store),
            closing(self._reader),
            check_in_background(self._store.path.parent),
            ThreadPoolExecutor(1, "journal") as thread,
        ):
            while self._writing and not (self._closing and self._whole == self.latest):
                await self._wake.wait()
                if not self._closing:
                    self._wake.clear()
                try:
                    # Read before the commit, since an end that is appended during it is not yet safe.
                    keep_from = next(iter(self._open.values()), self.latest)
                    if self._values:
                        await self._commit(self._store, thread)
                        on_commit()
                    if self._closing or loop.time() >= self._texts_due_at:
                        self._texts_due_at = loop.time() + LINGER
                        await self._commit_texts(self._store, thread)
                    if loop.time() >= prune_at and not await self._prune(self._store, thread, keep_from):
                        prune_at = loop.time() + _PRUNE_INTERVAL
                except BrokerError as error:
                    self._stop(error)
        on_commit()  # after a failure, everything counts as safe

    async def _commit(self, store: Store, thread: Executor) -> None:
        values = self._values
        ticket = self.latest
        self._values = []
        await asyncio.get_running_loop().run_in_executor(thread, store.append, values)
        self.safe = max(self.safe, ticket)

    async def _commit_texts(self, store: Store, thread: Executor) -> None:
        """Only those of safe events, since a crash would give the others' numbers to new ones."""
        ticket = self.safe
        count = bisect.bisect_right(self._texts, ticket, key=itemgetter(0))
        texts = self._texts[:count]
        del self._texts[:count]
        if texts:
            await asyncio.get_running_loop().run_in_executor(thread, store.append_texts, texts)
        self._whole = max(self._whole, ticket)
        self._committed.set()

    async def _prune(self, store: Store, thread: Executor, keep_from: int) -> bool:
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(thread, store.check_in_place)
        cutoff = time.time() - self._max_age
        return await loop.run_in_executor(thread, store.prune, self._max_bytes, cutoff, keep_from)

    def _stop(self, error: BrokerError) -> None:
        assert self.folder
        if isinstance(error, Damaged):
            note_damage(self.folder, error)
        if self._writing:
            self._writing = False
            self.do_without(str(error))
            if not record_gap(self.folder):
                log.error("no disk can record that the journal is incomplete. Remove it before the next start.")
        self._reader = None
        self._values.clear()
        self._texts.clear()
        self.safe = self.latest
        self._whole = self.latest
        self._committed.set()
        self._wake.set()
