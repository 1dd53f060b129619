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
    accounts: int = 0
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
class Account:
    """What one job holds of one bundle, waits for, and is owed."""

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
    account: Account
    rank: int


Item = TypeVar("Item", bound=Queued)


class FairQueue(Generic[Item]):
    def __init__(self) -> None:
        self._accounts: dict[Account, None] = {}
        self._by_rank: dict[int, Item] = {}
        self._chance = random.Random(0)

    def add(self, item: Item) -> None:
        if item.rank not in self._by_rank:
            self._by_rank[item.rank] = item
            item.account.in_line.add(item.rank)
            heapq.heappush(item.account.ranks, item.rank)
            self._accounts[item.account] = None

    def discard(self, item: Item) -> None:
        if self._by_rank.get(item.rank) is not item:  # a retry may have taken its rank
            return
        del self._by_rank[item.rank]
        account = item.account
        account.in_line.remove(item.rank)
        if len(account.ranks) > 2 * len(account.in_line):
            account.ranks = sorted(account.in_line)
        if not account.in_line:
            del self._accounts[account]

    def contenders(self) -> list[Account]:
        """The jobs that have an episode in line and may take another slot."""
        return [account for account in self._accounts if account.job.has_room]

    def take(self, contenders: list[Account]) -> Item:
        account = contenders[0] if len(contenders) == 1 else choose(contenders)
        account.served = True
        item = self._by_rank[account.first_rank()]
        heapq.heappop(account.ranks)
        self.discard(item)
        return item

    def take_any(self, contenders: list[Account]) -> Item:
        """A sample of the whole queue, whose head may be nothing but broken tasks."""
        account = self._chance.choice(contenders)
        while (rank := self._chance.choice(account.ranks)) not in account.in_line:
            pass
        item = self._by_rank[rank]
        self.discard(item)
        return item


def choose(accounts: list[Account]) -> Account:
    slots = sum(account.held for account in accounts) + 1
    weight = sum(account.job.share.weight for account in accounts)
    owed = {account: slots * account.job.share.weight / weight - account.held for account in accounts}
    chosen = max(accounts, key=lambda account: (not account.served, owed[account] + account.credit))
    owed[chosen] -= 1
    for account in accounts:
        account.credit = max(-1.0, min(1.0, account.credit + owed[account] / slots))
    return chosen
