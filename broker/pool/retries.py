"""One bundle's failing tasks, and the episodes that wait to be deployed again.

GRPO deploys one task many times in a row, so failures are kept by task. A failing task has one deploy at a time, its
*probe*, after a pause that doubles. Its other episodes wait out of line, and any success lets them all back in.

A task is broken when all of these hold, since a shorter outage, bad luck or a bad host could otherwise explain it:

1. a probe has failed that was tried `outage_timeout` or more after the first failure;
2. it has had `TRIES` tries, or has been failing for `deploy_timeout`;
3. it has failed on every worker that has been deploying other tasks, or on `WITNESSES` of them.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from broker.episodes import Failure, Task
from broker.pool.backoff import Breaker
from broker.pool.limits import Limits

TRIES = 4
WITNESSES = 3
_FIRST_PAUSE = 1 / 128
_LONGEST_PAUSE = 1 / 8
"""Both are parts of `outage_timeout`, which makes about 12 tries within it."""


class _Worker(Protocol):
    @property
    def breaker(self) -> Breaker: ...


class _Slot(Protocol):
    @property
    def task(self) -> Task: ...
    @property
    def is_starting(self) -> bool: ...


class _Episode(Protocol):
    @property
    def task(self) -> Task: ...


Episode = TypeVar("Episode", bound=_Episode)
Worker = TypeVar("Worker", bound=_Worker)


@dataclass(eq=False, slots=True)
class FailingTask(Generic[Episode, Worker]):
    task: Task
    since: float
    failure: Failure
    failed_at: float = 0.0
    tries: int = 0
    pause: float = 0.0
    probe: _Slot | None = None
    workers: set[Worker] = field(default_factory=set)
    """Those that it has failed on."""
    episodes: dict[Episode, None] = field(default_factory=dict)

    def is_overdue(self, tried_at: float, limits: Limits) -> bool:
        has_had_its_tries = self.tries >= TRIES or self.failed_at - self.since >= limits.deploy_timeout
        return tried_at - self.since >= limits.outage_timeout and has_had_its_tries

    def witnesses(self, workers: list[Worker]) -> list[Worker]:
        """The workers of which one more must try the task before it counts as broken."""
        proven = [worker for worker in workers if worker.breaker.is_proven] or workers
        untried = [worker for worker in proven if worker not in self.workers]
        return untried if len(proven) - len(untried) < WITNESSES else []


class Retries(Generic[Episode, Worker]):
    def __init__(self) -> None:
        self.due: OrderedDict[FailingTask[Episode, Worker], None] = OrderedDict()
        """Their pause is over, and an episode of theirs waits."""
        self._failing: dict[Task, FailingTask[Episode, Worker]] = {}

    def of(self, task: Task) -> FailingTask[Episode, Worker] | None:
        return self._failing.get(task) if self._failing else None

    @property
    def latest_failure(self) -> Failure | None:
        latest = max(self._failing.values(), key=lambda each: each.failed_at, default=None)
        return latest.failure if latest else None

    def stubborn(self) -> list[FailingTask[Episode, Worker]]:
        """The tasks that have failed `TRIES` times, and are still wanted."""
        tried = (each for each in self._failing.values() if each.tries >= TRIES)
        return [each for each in tried if each.episodes or (each.probe and each.probe.is_starting)]

    def failed(
        self, slot: _Slot, worker: Worker, failure: Failure, now: float, limits: Limits
    ) -> FailingTask[Episode, Worker]:
        failing = self.of(slot.task)
        if failing is None:
            failing = self._failing[slot.task] = FailingTask(slot.task, now, failure, probe=slot)
        failing.failure = failure
        failing.workers.add(worker)
        if slot is failing.probe:  # the others were begun with the first, and say nothing new
            failing.probe = None
            failing.failed_at = now
            failing.tries += 1
            longer = failing.pause * 2 or limits.outage_timeout * _FIRST_PAUSE
            failing.pause = min(longer, limits.outage_timeout * _LONGEST_PAUSE)
        return failing

    def succeeded(self, task: Task) -> list[Episode]:
        """Returns the episodes that waited for it."""
        failing = self.of(task)
        if failing is None:
            return []
        del self._failing[task]
        self.due.pop(failing, None)
        return list(failing.episodes)

    def probe_with(self, failing: FailingTask[Episode, Worker], slot: _Slot) -> None:
        failing.probe = slot
        self.due.pop(failing, None)

    def discard(self, episode: Episode) -> None:
        if failing := self.of(episode.task):
            failing.episodes.pop(episode, None)
            if not failing.episodes:
                self.due.pop(failing, None)

    def tick(self, now: float, limits: Limits) -> None:
        for failing in list(self._failing.values()):
            if failing.probe and failing.probe.is_starting:
                continue
            if failing.episodes and now - failing.failed_at >= failing.pause:
                self.due[failing] = None
            elif not failing.episodes and now - failing.failed_at > limits.outage_timeout:
                del self._failing[failing.task]
