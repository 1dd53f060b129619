"""What the pool keeps track of, and the effects that it asks for."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from broker.episodes import Failure, Task
from broker.pool.backoff import Breaker, Ceiling
from broker.pool.clock import Clock
from broker.pool.queue import FairQueue, Lane


class State(StrEnum):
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
class Episode:
    id: str
    bundle: Bundle
    lane: Lane
    task: Task
    ticket: int
    queued_at: float = 0.0
    slot: Slot | None = None
    ended: bool = False


@dataclass(eq=False, slots=True)
class Slot:
    """One deployment, from the decision to start it until it is torn down."""

    number: int
    worker: Worker
    task: Task
    state: State = State.STARTING
    episode: Episode | None = None
    """None while it is a spare, which is a warm episode that nobody has claimed, and while it closes."""
    lane: Lane | None = None


@dataclass(eq=False, slots=True)
class Worker:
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
    workers: dict[str, Worker] = field(default_factory=dict)
    lanes: dict[str, Lane] = field(default_factory=dict)
    queue: FairQueue = field(default_factory=FairQueue)
    breaker: Breaker = field(default_factory=Breaker)
    ceiling: Ceiling = field(default_factory=Ceiling)
    held: int = 0
    closing: int = 0
    row_bytes: int = 0
    deploys: Counter[str] = field(default_factory=Counter)
    """In progress, by host."""
    waiting: Clock[Episode] = field(default_factory=Clock)
    """Every episode without a slot, in line or set aside."""
    unanswered: Clock[Episode] = field(default_factory=Clock)
    """Those of them whose seed is held back."""
    deploying: Clock[Slot] = field(default_factory=Clock)
    busy: Clock[Episode] = field(default_factory=Clock)
    idle: Clock[Episode] = field(default_factory=Clock)

    @property
    def capacity(self) -> int:
        return int(min(self.limits.capacity, sum(w.size if w.usable else len(w.held) for w in self.workers.values())))

    @property
    def free(self) -> float:
        return min(self.capacity, self.ceiling.slots) - self.held

    def place(self, now: float) -> Worker | None:
        """The least loaded worker that may start a deploy now."""
        limits = self.limits
        if self.held >= min(limits.capacity, self.ceiling.slots) or (self.deploying and self.breaker.is_probing(now)):
            return None
        best, least = None, 1.0
        for worker in self.workers.values():
            load = len(worker.held) / worker.size
            if (
                load < least
                and worker.usable
                and self.deploys[worker.host] < (limits.max_deploys or worker.max_deploys)
            ):
                best, least = worker, load
        return best


class Admit(NamedTuple):
    """Answer the episode's seed."""

    episode: Episode


class Grant(NamedTuple):
    """The episode has this slot, which may still be starting."""

    episode: Episode
    slot: Slot


class Deploy(NamedTuple):
    slot: Slot


class Activate(NamedTuple):
    """The episode can take calls."""

    episode: Episode


class Mask(NamedTuple):
    """The pool has ended the episode."""

    episode: Episode
    failure: Failure


class TearDown(NamedTuple):
    slot: Slot


Effect = Admit | Grant | Deploy | Activate | Mask | TearDown
