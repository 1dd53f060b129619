"""What the pool keeps track of. Others may read these records, and only the pool changes them."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum, auto

from broker.episodes import Attempt, Task
from broker.pool.backoff import Breaker, Ceiling
from broker.pool.clock import Clock
from broker.pool.limits import Limits
from broker.pool.quarantine import Quarantine
from broker.pool.queue import Account, FairQueue, Job
from broker.pool.retries import Retries
from broker.pool.sizing import Bound, Size


class SlotState(StrEnum):
    STARTING = auto()
    WARM = auto()
    ACTIVE = auto()
    SCORING = auto()
    CLOSING = auto()


@dataclass(eq=False, slots=True)
class PooledEpisode:
    """An episode as the pool knows it: a claim on a slot."""

    id: str
    bundle: Bundle
    account: Account
    task: Task
    rank: int
    """Its place in its job's queue. The lowest goes first."""
    queued_at: float
    attempt: Attempt | None = None
    slot: Slot | None = None
    ended: bool = False

    @property
    def job(self) -> str:
        return self.account.job.name


@dataclass(eq=False, slots=True)
class Slot:
    """One deployment, from the decision to start it until it is torn down."""

    number: int
    worker: PooledWorker
    task: Task
    state: SlotState = SlotState.STARTING
    episode: PooledEpisode | None = None
    """None while it is a spare, which is a warm episode that nobody has claimed, and while it closes."""
    account: Account | None = None
    is_lent: bool = False
    """Its scoring waits for its group, so it counts against no limit until its teardown."""

    @property
    def is_starting(self) -> bool:
        return self.state is SlotState.STARTING


@dataclass(eq=False, slots=True)
class PooledWorker:
    id: str
    bundle: Bundle
    host: str = ""
    slots: int = 0
    fitted: Size | None = None
    """Where its slots follow its host."""
    max_deploys: float = math.inf
    usable: bool = False
    held: dict[int, Slot] = field(default_factory=dict)
    breaker: Breaker = field(default_factory=Breaker)
    taken: int = 0
    """How many of the slots that it holds are not lent."""

    @property
    def size(self) -> int:
        return self.fitted.slots if self.fitted else self.slots or self.bundle.limits.slots


@dataclass(eq=False, slots=True)
class Family:
    """What the versions of one bundle share."""

    versions: list[Bundle] = field(default_factory=list)
    held: int = 0
    ceiling: Ceiling = field(default_factory=Ceiling)
    deploys: Counter[str] = field(default_factory=Counter)
    """In progress, by host."""
    accounts: dict[Job, Account] = field(default_factory=dict)
    """Each job's part of all versions together, for `turns.py`."""

    @property
    def capacity(self) -> int:
        return int(min(self.versions[0].limits.capacity, sum(each.capacity for each in self.versions)))


@dataclass(eq=False, slots=True)
class Bundle:
    """One version of a bundle. It has its own workers and queue, and `limits.capacity` holds for its whole family."""

    name: str
    limits: Limits
    family: Family
    workers: dict[str, PooledWorker] = field(default_factory=dict)
    accounts: dict[str, Account] = field(default_factory=dict)
    queue: FairQueue[PooledEpisode] = field(default_factory=FairQueue)
    retries: Retries[PooledEpisode, PooledWorker] = field(default_factory=Retries)
    quarantine: Quarantine[PooledEpisode, PooledWorker] = field(default_factory=Quarantine)
    held: int = 0
    closing: int = 0
    row_bytes: int = 0
    waiting: Clock[PooledEpisode] = field(default_factory=Clock)
    """Every episode without a slot: in line, set aside, of a failing task, or in quarantine."""
    unanswered: Clock[PooledEpisode] = field(default_factory=Clock)
    """Those of them whose seed is held back."""
    deploying: Clock[Slot] = field(default_factory=Clock)
    busy: Clock[PooledEpisode] = field(default_factory=Clock)
    idle: Clock[PooledEpisode] = field(default_factory=Clock)
    awaiting_group: Clock[PooledEpisode] = field(default_factory=Clock)
    """Those being scored by a source that is `limits.in_groups`. They are not `busy`."""
    quickest_scoring: float | None = None
    """In seconds, of all so far."""

    @property
    def capacity(self) -> int:
        offered = sum(worker.size if worker.usable else worker.taken for worker in self.workers.values())
        return int(min(self.limits.capacity, offered))

    @property
    def bound(self) -> Bound | None:
        """What has set the size of most of the workers that follow their hosts."""
        bounds = [worker.fitted.bound for worker in self.workers.values() if worker.usable and worker.fitted]
        return statistics.mode(bounds) if bounds else None

    @property
    def free(self) -> float:
        return min(self.capacity - self.held, self.shared_room)

    @property
    def shared_room(self) -> float:
        """Slots that are left to all its versions together."""
        return min(self.limits.capacity, self.family.ceiling.slots) - self.family.held

    def place(self, now: float) -> PooledWorker | None:
        """Where an episode from the queue may be deployed now."""
        patience = self.limits.outage_timeout
        return self.place_among([each for each in self.at_large() if not each.breaker.is_pausing(now, patience)])

    def place_among(
        self, workers: Iterable[PooledWorker], shunned: Container[PooledWorker] = ()
    ) -> PooledWorker | None:
        """The least loaded of them that may start a deploy now, and a shunned one only if no other may."""
        if self.family.held >= min(self.limits.capacity, self.family.ceiling.slots):
            return None
        best = None
        best_rank = math.inf
        for worker in workers:
            load = worker.taken / worker.size
            rank = load + (worker in shunned)
            most_deploys = self.limits.max_deploys or worker.max_deploys
            if load < 1 and rank < best_rank and self.family.deploys[worker.host] < most_deploys:
                best = worker
                best_rank = rank
        return best

    def at_large(self) -> list[PooledWorker]:
        """The workers that take any episode."""
        return [worker for worker in self.workers.values() if worker.usable and worker is not self.quarantine.worker]

    def is_backing_off(self, now: float) -> bool:
        workers = self.at_large()
        return bool(workers) and all(each.breaker.is_tripped(now, self.limits.outage_timeout) for each in workers)

    def slots(self) -> Iterator[Slot]:
        for worker in self.workers.values():
            yield from worker.held.values()
