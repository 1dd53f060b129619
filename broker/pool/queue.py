"""One bundle's queue: weighted fairness between jobs, and first come, first served within a job.

The next slot goes to the job that is furthest below its share of the slots in use. Slots are whole, so what a job is
owed beyond that is carried forward as credit: weights of 3 to 1 then hold even with a single slot.
"""

import heapq
import math
import random
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

_KEPT_TURNS = 100


@dataclass(frozen=True, slots=True)
class Share:
    weight: float = 1.0
    cap: float = math.inf


@dataclass(eq=False, slots=True)
class Job:
    name: str
    share: Share
    held: int = 0
    """Slots, across bundles."""
    lanes: int = 0
    turns: deque[float] = field(default_factory=lambda: deque(maxlen=_KEPT_TURNS))
    """Seconds for which its episodes were silent, before each of its latest requests."""

    @property
    def long_turn(self) -> float:
        """Nine in ten of those were no longer. Not the median, since the calls of one turn come with no pause."""
        return sorted(self.turns)[len(self.turns) * 9 // 10] if self.turns else math.inf

    @property
    def has_room(self) -> bool:
        return self.held < self.share.cap


@dataclass(eq=False, slots=True)
class Lane:
    """One job's part of one bundle."""

    job: Job
    held: int = 0
    episodes: int = 0
    """Open episodes, wherever they are."""
    in_line: set[int] = field(default_factory=set)
    """The ranks of its episodes that wait for a slot."""
    ranks: list[int] = field(default_factory=list)
    """A heap, so that an episode that comes back keeps its place. Ranks no longer in line are skipped."""
    credit: float = 0.0
    served: bool = False

    @property
    def demand(self) -> float:
        return max(0, min(len(self.in_line), self.job.share.cap - self.job.held))

    def first_rank(self) -> int:
        while self.ranks[0] not in self.in_line:
            heapq.heappop(self.ranks)
        return self.ranks[0]


class Queued(Protocol):
    lane: Lane
    rank: int


Item = TypeVar("Item", bound=Queued)


class FairQueue(Generic[Item]):
    def __init__(self) -> None:
        self._lanes: dict[Lane, None] = {}
        self._by_rank: dict[int, Item] = {}
        self._chance = random.Random(0)

    def add(self, item: Item) -> None:
        if item.rank not in self._by_rank:
            self._by_rank[item.rank] = item
            item.lane.in_line.add(item.rank)
            heapq.heappush(item.lane.ranks, item.rank)
            self._lanes[item.lane] = None

    def discard(self, item: Item) -> None:
        if self._by_rank.get(item.rank) is not item:  # a retry may have taken its rank
            return
        del self._by_rank[item.rank]
        lane = item.lane
        lane.in_line.remove(item.rank)
        if len(lane.ranks) > 2 * len(lane.in_line):
            lane.ranks = sorted(lane.in_line)
        if not lane.in_line:
            del self._lanes[lane]

    def contenders(self) -> list[Lane]:
        """The jobs that have an episode in line and may take another slot."""
        return [lane for lane in self._lanes if lane.job.has_room]

    def take(self, contenders: list[Lane]) -> Item:
        lane = contenders[0] if len(contenders) == 1 else choose(contenders)
        lane.served = True
        item = self._by_rank[lane.first_rank()]
        heapq.heappop(lane.ranks)
        self.discard(item)
        return item

    def take_any(self, contenders: list[Lane]) -> Item:
        """A sample of the whole queue, whose head may be nothing but broken tasks."""
        lane = self._chance.choice(contenders)
        while (rank := self._chance.choice(lane.ranks)) not in lane.in_line:
            pass
        item = self._by_rank[rank]
        self.discard(item)
        return item


def choose(lanes: list[Lane]) -> Lane:
    slots = sum(lane.held for lane in lanes) + 1
    weight = sum(lane.job.share.weight for lane in lanes)
    owed = {lane: slots * lane.job.share.weight / weight - lane.held for lane in lanes}
    chosen = max(lanes, key=lambda lane: (not lane.served, owed[lane] + lane.credit))
    owed[chosen] -= 1
    for lane in lanes:
        lane.credit = max(-1.0, min(1.0, lane.credit + owed[lane] / slots))
    return chosen
