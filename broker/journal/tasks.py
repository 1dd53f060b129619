"""The journal's ended episodes, summed up by task.

GRPO learns from the differences between the rewards of one task's rollouts. So a task whose rewards never differ
teaches it nothing, and neither does one that is always masked.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from broker.episodes import ALWAYS_MASKED, SAME_REWARD, BrokerError
from broker.journal.episodes import entries_in
from broker.journal.rows import task_name
from broker.journal.store import Store
from broker.wire import broker_pb2 as pb

_FEWEST_FOR_A_FINDING = 2
_RANKS = {ALWAYS_MASKED: 0, SAME_REWARD: 1, "": 2}
_RESULTS_PER_PAGE = 500


class _Key(NamedTuple):
    bundle: str
    split: str
    task: str
    job: str
    since: float


@dataclass(slots=True)
class _Outcomes:
    scored: int = 0
    masked: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of the squared distances from the mean, by Welford's method."""
    lowest: float = math.inf
    highest: float = -math.inf
    failure: bytes = b""
    """The first that was added, serialized, since a message would keep its whole verdict alive."""

    def add(self, verdict: pb.Verdict) -> None:
        if verdict.HasField("failure"):
            self.masked += 1
            self.failure = self.failure or verdict.failure.SerializeToString()
            return
        reward = verdict.reward
        self.scored += 1
        distance = reward - self.mean
        self.mean += reward / self.scored - self.mean / self.scored  # which cannot overflow
        self.squares += distance * (reward - self.mean) if self.scored > 1 else 0
        self.lowest = min(self.lowest, reward)
        self.highest = max(self.highest, reward)

    @property
    def finding(self) -> str:
        if self.masked >= _FEWEST_FOR_A_FINDING and not self.scored:
            return ALWAYS_MASKED
        if self.scored >= _FEWEST_FOR_A_FINDING and self.lowest == self.highest:
            return SAME_REWARD
        return ""

    def result(self, key: _Key) -> pb.TaskResult:
        result = pb.TaskResult(**key._asdict(), scored=self.scored, masked=self.masked, finding=self.finding)
        if self.masked:
            result.failure.MergeFromString(self.failure)
        if self.scored:
            result.mean = self.mean
            result.lowest = self.lowest
            result.highest = self.highest
            # The bound holds for any rewards, and stands in where their squares overflow.
            result.spread = min(self.highest / 2 - self.lowest / 2, math.sqrt(abs(self.squares) / self.scored))
        return result


def list_tasks(store: Store, query: pb.ListTasksRequest) -> Iterator[pb.ListTasksResponse]:
    """At least one page."""
    if not (query.period == 0 or 1 <= query.period < math.inf) or not math.isfinite(query.since):
        raise BrokerError("a period must be 1 second or more, and begin at a finite time.")
    outcomes = _outcomes_by_task(store, query)
    findings = Counter(each.finding for each in outcomes.values() if each.finding)
    ranked = _ranked(outcomes, is_parted=bool(query.by_job or query.period))[: query.limit or None]
    for start in range(0, len(ranked) or 1, _RESULTS_PER_PAGE):
        results = [outcomes[key].result(key) for key in ranked[start : start + _RESULTS_PER_PAGE]]
        yield pb.ListTasksResponse(results=results, total=len(outcomes), findings=findings)


def _outcomes_by_task(store: Store, query: pb.ListTasksRequest) -> dict[_Key, _Outcomes]:
    outcomes: dict[_Key, _Outcomes] = defaultdict(_Outcomes)
    by_job = query.by_job
    period = query.period
    for _, first, last in entries_in(store, query):
        seed = first.seeded.seed
        if last is None or seed.recorded:  # a recorded rollout was counted when it was played
            continue
        since = first.at - (first.at - query.since) % period if period else 0
        task = seed.task
        key = _Key(seed.bundle, task.split, task_name(task), seed.job if by_job else "", round(since, 3))
        outcomes[key].add(last.ended)
    return outcomes


def _ranked(outcomes: dict[_Key, _Outcomes], *, is_parted: bool) -> list[_Key]:
    """A task's jobs and periods are there to be compared, so they stay together."""
    if is_parted:
        return sorted(outcomes)
    return sorted(outcomes, key=lambda key: (_RANKS[outcomes[key].finding], outcomes[key].mean, key))
