"""One bundle's suspects: episodes that may be what kills workers. They are deployed on a worker of their own.

Each suspect has a *company*, the most suspects that may be deployed while it is, itself included. `broker.play` shrinks
it with every crash, until the one that crashes is alone. Suspects take their turns oldest first.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Sized
from typing import Generic, Protocol, TypeVar

from broker.pool.queue import Queued

WORKER_WAIT = 5.0
"""Seconds that a launcher gets to add an empty worker, before a busy one is taken."""


class _Worker(Protocol):
    @property
    def usable(self) -> bool: ...
    @property
    def held(self) -> Sized: ...


Episode = TypeVar("Episode", bound=Queued)
Worker = TypeVar("Worker", bound=_Worker)


class Quarantine(Generic[Episode, Worker]):
    def __init__(self) -> None:
        self.companies: dict[Episode, int] = {}
        self.worker: Worker | None = None
        """Takes no episodes but suspects. Those that it has, and those that are acquitted on it, play on."""
        self._wanted_since = 0.0
        self._in_line: dict[int, Episode] = {}
        """By rank."""
        self._ranks: list[int] = []
        """A heap. Ranks that are no longer in line are skipped."""
        self._deployed: Counter[int] = Counter()
        """How many suspects of each company have a slot."""

    def line_up(self, episode: Episode, company: int, now: float) -> None:
        """A new suspect, or one that has lost its slot."""
        if not self.companies:
            self._wanted_since = now
        self._remove(episode)
        self.companies[episode] = company
        self._in_line[episode.rank] = episode
        heapq.heappush(self._ranks, episode.rank)

    def discard(self, episode: Episode) -> None:
        self._remove(episode)
        if not self.companies:
            self.worker = None
            self._ranks.clear()

    def choose_worker(self, workers: Collection[Worker], now: float) -> None:
        if self.worker and self.worker.usable:
            return
        if self.worker:
            self.worker = None
            self._wanted_since = now
        least_busy = min((each for each in workers if each.usable), key=lambda each: len(each.held), default=None)
        one_is_joining = any(not each.usable and not each.held for each in workers)
        may_wait = one_is_joining or now - self._wanted_since < WORKER_WAIT
        if least_busy and not (least_busy.held and may_wait):
            self.worker = least_busy

    def next_up(self) -> Episode | None:
        """The suspect whose turn it is, if the company of those that are deployed leaves room for it."""
        if not self._in_line:
            return None
        while self._ranks[0] not in self._in_line:
            heapq.heappop(self._ranks)
        oldest = self._in_line[self._ranks[0]]
        return oldest if self._deployed.total() < min([self.companies[oldest], *+self._deployed]) else None

    def take(self, episode: Episode) -> None:
        del self._in_line[episode.rank]
        self._deployed[self.companies[episode]] += 1

    def _remove(self, episode: Episode) -> None:
        company = self.companies.pop(episode, 0)
        if company and not self._in_line.pop(episode.rank, None):
            self._deployed[company] -= 1
