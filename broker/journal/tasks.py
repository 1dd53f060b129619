"""The journal's ended episodes, summed up by task.

A task whose rewards never differ teaches GRPO nothing, and neither does one that is always masked. An episode that was
cancelled says nothing of its task, and is left out.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from broker.episodes import ALWAYS_MASKED, SAME_REWARD, BrokerError, Kind
from broker.journal.index import OPEN, SCORED, Index, Subject
from broker.journal.store import Store
from broker.rewards import mean_of, spread_of
from broker.wire import broker_pb2 as pb

_FEWEST_FOR_A_FINDING = 2
_RANKS = {ALWAYS_MASKED: 0, SAME_REWARD: 1, "": 2}
_RESULTS_PER_PAGE = 500


class _Key(NamedTuple):
    bundle: str
    split: str
    task: str
    digest: str
    job: str
    since: float


def list_tasks(store: Store, query: pb.ListTasksRequest) -> Iterator[pb.ListTasksResponse]:
    """At least one page."""
    if not (query.period == 0 or 1 <= query.period < math.inf) or not math.isfinite(query.since):
        raise BrokerError("a period must be 1 second or more, and begin at a finite time.")

    def is_meant(subject: Subject) -> bool:
        return subject.is_rollout and query.bundle in ("", subject.bundle) and query.job in ("", subject.job)

    index = Index(query.since)
    index.catch_up(store)
    tasks = Tasks(index, index.rows(is_meant, query.since, query.until), query)
    listed = tasks.results[: query.limit or None]
    for start in range(0, len(listed) or 1, _RESULTS_PER_PAGE):
        yield tasks.page_of(listed[start : start + _RESULTS_PER_PAGE], store)


class Tasks:
    def __init__(self, index: Index, rows: Iterable[int], query: pb.ListTasksRequest) -> None:
        """Of the query, only the way in which it parts a task's episodes is read."""
        self._index = index
        self._rewards: dict[_Key, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        """By version."""
        self._masks: dict[_Key, list[int]] = defaultdict(list)
        """Their rows."""
        periods = itertools.groupby(rows, lambda row: _start_of_period(index.times[row], query))
        for since, rows_of_period in periods if query.period else [(0.0, rows)]:
            self._add(rows_of_period, query, since)
        self.results = [self._result(key) for key in sorted(self._rewards.keys() | self._masks.keys())]
        """Those that teach nothing come first. But a task's jobs and periods are there to be compared."""
        if not (query.by_job or query.period):
            self.results.sort(key=lambda result: (_RANKS[result.finding], result.mean))
        self._findings = Counter(result.finding for result in self.results if result.finding)

    def page_of(self, results: list[pb.TaskResult], store: Store) -> pb.ListTasksResponse:
        """Some of the results, each with its latest mask."""
        for result in results:
            if result.masked:
                row = max(self._masks[_Key._make(getattr(result, name) for name in _Key._fields)])
                entry = store.entry(self._index.seqs[row])
                if entry and entry.last:
                    result.failure.CopyFrom(entry.last.ended.failure)
        return pb.ListTasksResponse(results=results, total=len(self.results), findings=self._findings)

    def _add(self, rows: Iterable[int], query: pb.ListTasksRequest, since: float) -> None:
        index = self._index
        states, numbers, rewards = index.states, index.subject_numbers, index.rewards
        left_out = (OPEN, index.kinds.get(Kind.CLOSED))
        scored: dict[int, list[float]] = defaultdict(list)
        masked: dict[int, list[int]] = defaultdict(list)
        for row in rows:
            if states[row] == SCORED:
                scored[numbers[row]].append(rewards[row])
            elif states[row] not in left_out:
                masked[numbers[row]].append(row)
        subjects = list(index.subjects)
        for number, found in scored.items():
            subject = subjects[number]
            self._rewards[_key_of(subject, query, since)][subject.version] += found
        for number, masks in masked.items():
            self._masks[_key_of(subjects[number], query, since)] += masks

    def _result(self, key: _Key) -> pb.TaskResult:
        result = pb.TaskResult(**key._asdict(), masked=len(self._masks.get(key, ())))
        if key not in self._rewards:
            result.finding = ALWAYS_MASKED if result.masked >= _FEWEST_FOR_A_FINDING else ""
            return result
        by_version = self._rewards[key].values()
        rewards = list(itertools.chain.from_iterable(by_version))
        result.scored = len(rewards)
        result.mean = mean_of(rewards)
        result.lowest = min(rewards)
        result.highest = max(rewards)
        result.spread = spread_of(by_version)
        if not result.spread and max(map(len, by_version)) >= _FEWEST_FOR_A_FINDING:
            result.finding = SAME_REWARD
        return result


def _key_of(subject: Subject, query: pb.ListTasksRequest, since: float) -> _Key:
    digest = subject.digest if query.by_digest else ""
    return _Key(subject.bundle, subject.split, subject.task, digest, subject.job if query.by_job else "", since)


def _start_of_period(at: float, query: pb.ListTasksRequest) -> float:
    return round(at - (at - query.since) % query.period, 3)
