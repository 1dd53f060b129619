"""Appending to the journal without making the event loop wait.

Events are committed in groups, on a thread. Whatever must not be said before an event is safe waits on its ticket;
the rest goes with the next group. If a commit fails, the broker plays on without a journal, and leaves a mark so that
the next run does not trust the episodes that were open.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil

from broker.episodes import BrokerError
from broker.journal.store import COLUMNS, END, OTHER, SEED, Store
from broker.wire import broker_pb2 as pb

GAP_FILE = "journal.gap"
LINGER = 0.1
_PRUNE_INTERVAL = 2.0

log = logging.getLogger(__name__)


class Journal:
    """With no folder it keeps nothing, and everything is safe at once."""

    def __init__(self, folder: Path | None, max_bytes: int, max_age: float) -> None:
        self.folder = folder
        self.error = ""
        self._bounds = max_bytes, max_age
        self._store = Store(folder, writable=True) if folder else None
        self._reader = Store(folder) if folder else None
        self._writing = folder is not None
        self._appended = self._safe = self._store.last_seq() if self._store else 0
        self._values: list[str | int | bytes] = []
        self._waiting: list[tuple[int, Callable[[], None]]] = []
        self._open: dict[str, int] = {}
        self._wake = asyncio.Event()
        self._closing = False

    def open_episodes(self) -> dict[str, list[pb.Event]]:
        found = self._reader.open_episodes() if self._reader else {}
        self._open = {episode: seq for episode, (seq, _) in found.items()}
        return {episode: events for episode, (_, events) in found.items()}

    def whole_since(self) -> float:
        """The time since which no event can be missing: a power cut or a failed commit loses the last ones."""
        gap = self.folder / GAP_FILE if self.folder else None
        return max(psutil.boot_time(), gap.stat().st_mtime if gap and gap.exists() else 0)

    def verdict(self, episode: str) -> pb.Verdict | None:
        try:
            return self._reader.verdict(episode) if self._reader else None
        except BrokerError as error:
            self._stop(error)
            return None

    def append(self, episode: str, event: pb.Event) -> int:
        """Returns the event's ticket."""
        if self._writing:
            event.at = time.time()
            self._appended += 1
            mark = OTHER
            if (kind := event.WhichOneof("kind")) == "seeded":
                mark, self._open[episode] = SEED, self._appended
            elif kind == "ended":
                mark = END
                self._open.pop(episode, None)
            self._values += (episode, mark, event.SerializeToString())
        return self._appended

    def after(self, ticket: int, then: Callable[[], None]) -> None:
        """Calls `then` once the ticket's event would survive a killed process."""
        if ticket <= self._safe:
            then()
        else:
            self._waiting.append((ticket, then))
            self._wake.set()

    @property
    def latest(self) -> int:
        return self._appended

    def nudge(self) -> None:
        """Commits the events that nothing waits for. Call every `LINGER` seconds."""
        self._wake.set()

    def close(self) -> None:
        """Makes `run` commit what is left and return."""
        self._closing = True
        self._wake.set()

    async def run(self) -> None:
        if self._store is None or self._reader is None:
            return
        loop, prune_at = asyncio.get_running_loop(), 0.0
        with closing(self._store), closing(self._reader), ThreadPoolExecutor(1, "journal") as thread:
            while self._writing and not (self._closing and not self._values):
                await self._wake.wait()
                if not self._closing:
                    self._wake.clear()
                values, self._values = self._values, []
                keep_from = next(iter(self._open.values()), self._appended)
                try:
                    if values:
                        await loop.run_in_executor(thread, self._store.append, values)
                        self._release(self._safe + len(values) // COLUMNS)
                    if loop.time() >= prune_at:
                        max_bytes, cutoff = self._bounds[0], time.time() - self._bounds[1]
                        if not await loop.run_in_executor(thread, self._store.prune, max_bytes, cutoff, keep_from):
                            prune_at = loop.time() + _PRUNE_INTERVAL
                except BrokerError as error:
                    self._stop(error)

    def _release(self, safe: int) -> None:
        self._safe = max(self._safe, safe)
        waiting, self._waiting = self._waiting, []
        for ticket, then in waiting:
            self.after(ticket, then)

    def _stop(self, error: BrokerError) -> None:
        assert self.folder
        if self._writing:
            gap, now = self.folder / GAP_FILE, time.time()
            gap.touch(mode=0o600)
            os.utime(gap, (now, now))  # the file system's own clock lags, and would vouch for the last seeds
            self.error, self._writing = str(error), False
            log.error("%s Playing on without a journal: open episodes will not survive a restart.", error)
        self._reader = None
        self._values.clear()
        self._release(self._appended)
