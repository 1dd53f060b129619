"""How many slots a worker has when nobody has said, with no I/O and no clock. It is the least of:

1. Demand. Twice its deployed episodes, so that each doubling is measured before the next.
2. CPU. Twice the episodes that would just fill the host's cores, or the one that the worker's Python runs on.
3. Descriptors. The episodes that would take half of those that it may open.
4. Memory. Its part of the room that all the workers under one allowance share. Those that want less than an equal part
   leave the rest to the others.

The first two never give less than `FIRST_SLOTS`, and the last two never less than one. A slot that is held is never
taken away: a worker that is above its size takes no episodes until it is below.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple, Protocol

from broker.episodes import MIB
from broker.host.cpu import SATURATED

FIRST_SLOTS = 8
UNSEEN_MEMORY = 512 * MIB
"""Assumed of an episode until one has been seen to its end, since it may take its memory late."""
_LESSON = 60.0
"""Seconds of play that say as much as one episode's end, for a trainer that ends none until it has started all."""
_RESERVE = 0.1
"""Of the allowance."""
_USABLE = 0.75
"""Of the rest that would be free with no episodes."""
_DESCRIPTORS = 0.5
_OVERBOOKING = 2
"""So that the cores stay busy, while a whole step's scoring at once still takes no more than two rollouts' time."""
_FADING = 60.0
"""Seconds of play over which CPU is averaged."""
_TRIAL = 5.0
"""Seconds for which each worker plays before more are started."""


class Bound(StrEnum):
    """What has set a size."""

    DEMAND = auto()
    CAUTION = auto()
    """Memory, while an episode is still assumed to take more than any has."""
    MEMORY = auto()
    CPU = auto()
    WORKERS = auto()
    """Their own Python fills a core each."""
    DESCRIPTORS = auto()


class Size(NamedTuple):
    slots: int
    bound: Bound


class Load(Protocol):
    """The proto's `Load` describes these."""

    memory_limit: int
    memory_available: int
    memory_when_empty: int
    memory_of_all: int
    memory_of_one: int
    scored: int
    deployed: int
    cores: int
    host_cpu: int
    own_cpu: int
    descriptors: int
    descriptor_limit: int


@dataclass(eq=False)
class Gauge:
    """What one worker has reported."""

    load: Load
    heard_at: float
    _idle: int = 0
    _counts: int = 0
    """Of its idle episodes, since its last load."""
    played: float = 0.0
    """Seconds. The rest are seconds too, and fade."""
    _span: float = 0.0
    _carried: float = 0.0
    _host_cpu: float = 0.0
    _own_cpu: float = 0.0

    def note_idle(self, episodes: int) -> None:
        """Those that wait for the model. Only the broker knows, since a busy worker has calls that it has not read."""
        self._idle += episodes
        self._counts += 1

    def note(self, load: Load, seconds: float, now: float) -> None:
        """Where the CPU is saturated, only the episodes that wait for the model are ones that it carries."""
        self.load = load
        self.heard_at = now
        idle = self._idle / max(1, self._counts)
        self._idle = self._counts = 0
        if load.deployed:
            carried = idle if max(load.host_cpu, load.own_cpu) > SATURATED else load.deployed
            kept = math.exp(-seconds / _FADING)
            self.played += seconds
            self._span = kept * self._span + seconds
            self._carried = kept * self._carried + seconds * carried
            self._host_cpu = kept * self._host_cpu + seconds * max(1, load.host_cpu) / 100
            self._own_cpu = kept * self._own_cpu + seconds * max(1, load.own_cpu) / 100

    @property
    def spare_cores(self) -> float:
        return (SATURATED / 100 - self._host_cpu / self._span) * self.load.cores if self._span else 0

    def most(self) -> Size:
        """But for memory."""
        load = self.load
        sizes = [Size(max(FIRST_SLOTS, 2 * load.deployed), Bound.DEMAND)]
        if busy := max(self._host_cpu, self._own_cpu):
            bound = Bound.CPU if busy == self._host_cpu else Bound.WORKERS
            sizes.append(Size(max(FIRST_SLOTS, int(_OVERBOOKING * self._carried / busy)), bound))
        if load.deployed and load.descriptors:
            slots = load.deployed * _DESCRIPTORS * load.descriptor_limit / load.descriptors
            sizes.append(Size(max(1, int(slots)), Bound.DESCRIPTORS))
        return min(sizes, key=lambda size: size.slots)


class Cost(NamedTuple):
    """The memory of an episode."""

    size: int
    bound: Bound = Bound.MEMORY


def cost_of_an_episode(gauges: Collection[Gauge]) -> Cost:
    """Of one version, whose workers these are. What is assumed gives way to what is measured."""
    lessons = sum(each.load.scored for each in gauges) + max(each.played for each in gauges) / _LESSON
    assumed = math.ceil(UNSEEN_MEMORY / (1 + lessons))
    measured = max(each.load.memory_of_one for each in gauges)
    return Cost(assumed, Bound.CAUTION) if assumed > measured else Cost(measured)


@dataclass(eq=False, frozen=True)
class Claim:
    """One worker's, on its allowance."""

    gauge: Gauge
    cost: Cost
    held: int
    waiting: int
    """Its part of its bundle's queue."""


class Fitted(NamedTuple):
    sizes: dict[Claim, Size]
    spare_memory: float
    """What is left once the queues have their slots."""


def fit(claims: Collection[Claim]) -> Fitted:
    """They share an allowance. However many of their slots are then taken, the episodes fit in it."""
    most = {claim: claim.gauge.most() for claim in claims}
    room = _room(claims)
    fair = _share_out(room, {claim: min(most[claim].slots, claim.held + claim.waiting) for claim in claims})
    room -= sum(claim.held * claim.cost.size for claim in claims)
    for_queue = _share_out(room, {claim: fair[claim] - claim.held for claim in claims})
    room -= sum(count * claim.cost.size for claim, count in for_queue.items())
    needed = {claim: min(fair[claim], claim.held) + for_queue[claim] for claim in claims}
    ahead = _share_out(room, {claim: most[claim].slots - needed[claim] for claim in claims})
    sizes = {}
    for claim in claims:
        slots = needed[claim] + ahead[claim]
        sizes[claim] = most[claim] if slots == most[claim].slots else Size(max(1, slots), claim.cost.bound)
    return Fitted(sizes, room)


def more_workers(gauges: Collection[Gauge], spare_memory: float) -> int:
    """For a queue that waits on these workers' own Python. At most as many again, and one for each core in all."""
    if any(each.played < _TRIAL or each.most().bound is not Bound.WORKERS for each in gauges):
        return 0
    by_cpu = min(min(math.ceil(each.spare_cores), each.load.cores - len(gauges)) for each in gauges)
    by_memory = spare_memory // max(1, *(each.load.memory_when_empty for each in gauges))
    return max(0, int(min(len(gauges), by_cpu, by_memory)))


def _room(claims: Collection[Claim]) -> float:
    """For all episodes, open ones included. A look at a worker's processes may be older than some episodes' ends."""
    host = max((claim.gauge for claim in claims), key=lambda gauge: gauge.heard_at).load
    loads = [claim.gauge.load for claim in claims]
    in_use = sum(min(load.memory_of_all, load.deployed * load.memory_of_one) for load in loads)
    free = min(host.memory_available + in_use, host.memory_limit - sum(load.memory_when_empty for load in loads))
    return _USABLE * (free - _RESERVE * host.memory_limit)


def _share_out(room: float, wanted: Mapping[Claim, int]) -> dict[Claim, int]:
    """Slots for each, with equal memory for all that want more than they get."""
    given = {}
    modest_first = sorted(wanted, key=lambda claim: wanted[claim] * claim.cost.size)
    for place, claim in enumerate(modest_first):
        given[claim] = max(0, min(wanted[claim], int(room / (len(wanted) - place) // claim.cost.size)))
        room -= given[claim] * claim.cost.size
    return given
