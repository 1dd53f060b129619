"""What the pool keeps track of. Others may read these records, and only the pool changes them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum, auto

from broker.episodes import Attempt, Task
from broker.pool.backoff import Breaker, Ceiling
from broker.pool.clock import Clock
from broker.pool.queue import FairQueue, Lane


class SlotState(StrEnum):
    STARTING = auto()
    WARM = auto()
    ACTIVE = auto()
    SCORING = auto()
    CLOSING = auto()


@dataclass(frozen=True, slots=True)
class Limits:
    capacity: float
    slots: int
    """For a worker that does not say how many it has."""
    max_queue: int
    queue_timeout: float
    deploy_timeout: float
    call_timeout: float
    idle_timeout: float
    warm_timeout: float
    max_deploys: int | None = None
    """On one host. None leaves it to each worker."""


@dataclass(eq=False, slots=True)
class PooledEpisode:
    """An episode as the pool knows it: a claim on a slot."""

    id: str
    bundle: Bundle
    lane: Lane
    task: Task
    rank: int
    """Its place in its job's queue. The lowest goes first."""
    queued_at: float
    attempt: Attempt | None = None
    slot: Slot | None = None
    ended: bool = False

    @property
    def job(self) -> str:
        return self.lane.job.name


@dataclass(eq=False, slots=True)
class Slot:
    """One deployment, from the decision to start it until it is torn down."""

    number: int
    worker: PooledWorker
    task: Task
    state: SlotState = SlotState.STARTING
    episode: PooledEpisode | None = None
    """None while it is a spare, which is a warm episode that nobody has claimed, and while it closes."""
    lane: Lane | None = None


@dataclass(eq=False, slots=True)
class PooledWorker:
    id: str
    bundle: Bundle
    host: str = ""
    slots: int = 0
    max_deploys: float = math.inf
    usable: bool = False
    held: dict[int, Slot] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return self.slots or self.bundle.limits.slots


@dataclass(eq=False, slots=True)
class Bundle:
    name: str
    limits: Limits
    workers: dict[str, PooledWorker] = field(default_factory=dict)
    lanes: dict[str, Lane] = field(default_factory=dict)
    queue: FairQueue[PooledEpisode] = field(default_factory=FairQueue)
    breaker: Breaker = field(default_factory=Breaker)
    ceiling: Ceiling = field(default_factory=Ceiling)
    held: int = 0
    closing: int = 0
    row_bytes: int = 0
    deploys: Counter[str] = field(default_factory=Counter)
    """In progress, by host."""
    waiting: Clock[PooledEpisode] = field(default_factory=Clock)
    """Every episode without a slot, in line or set aside."""
    unanswered: Clock[PooledEpisode] = field(default_factory=Clock)
    """Those of them whose seed is held back."""
    isolated: dict[PooledEpisode, None] = field(default_factory=dict)
    """Episodes that may have killed a worker, in the order in which they take their turns."""
    deploying: Clock[Slot] = field(default_factory=Clock)
    busy: Clock[PooledEpisode] = field(default_factory=Clock)
    idle: Clock[PooledEpisode] = field(default_factory=Clock)

    @property
    def capacity(self) -> int:
        offered = sum(worker.size if worker.usable else len(worker.held) for worker in self.workers.values())
        return int(min(self.limits.capacity, offered))

    @property
    def free(self) -> float:
        return min(self.capacity, self.ceiling.slots) - self.held

    def place(self, now: float) -> PooledWorker | None:
        """The least loaded worker that may start a deploy now."""
        if self.held >= min(self.limits.capacity, self.ceiling.slots):
            return None
        if self.deploying and self.breaker.is_probing(now):
            return None
        best = None
        least_load = 1.0
        for worker in self.workers.values():
            load = len(worker.held) / worker.size
            most_deploys = self.limits.max_deploys or worker.max_deploys
            if load < least_load and worker.usable and self.deploys[worker.host] < most_deploys:
                best = worker
                least_load = load
        return best

    def slots(self) -> Iterator[Slot]:
        for worker in self.workers.values():
            yield from worker.held.values()
