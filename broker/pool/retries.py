"""One bundle's failing tasks, and the episodes that wait to be deployed again.

GRPO deploys one task many times in a row, so failures are kept by task. A failing task has one deploy at a time, its
*probe*, after a pause that doubles. Its other episodes wait out of line, and any success lets them all back in.

A task is broken when all of these hold, since a shorter outage, bad luck or a bad host could otherwise explain it:

1. a probe has failed that was tried `outage_timeout` or more after the first failure;
2. it has had `TRIES` tries, or has been failing for `deploy_timeout`;
3. it has failed on every worker that has been deploying other tasks, or on `WITNESSES` of them.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from broker.episodes import Failure, Task

if TYPE_CHECKING:
    from broker.pool.state import Limits, PooledEpisode, PooledWorker, Slot

TRIES = 4
WITNESSES = 3
_FIRST_PAUSE = 1 / 128
_LONGEST_PAUSE = 1 / 8
"""Both are parts of `outage_timeout`, which makes about 12 tries within it."""


@dataclass(eq=False, slots=True)
class FailingTask:
    task: Task
    since: float
    failure: Failure
    failed_at: float = 0.0
    tries: int = 0
    pause: float = 0.0
    probe: Slot | None = None
    workers: set[PooledWorker] = field(default_factory=set)
    """Those that it has failed on."""
    episodes: dict[PooledEpisode, None] = field(default_factory=dict)

    def is_overdue(self, tried_at: float, limits: Limits) -> bool:
        has_had_its_tries = self.tries >= TRIES or self.failed_at - self.since >= limits.deploy_timeout
        return tried_at - self.since >= limits.outage_timeout and has_had_its_tries

    def witnesses(self, workers: list[PooledWorker]) -> list[PooledWorker]:
        """The workers of which one more must try the task before it counts as broken."""
        proven = [worker for worker in workers if worker.breaker.is_proven] or workers
        untried = [worker for worker in proven if worker not in self.workers]
        return untried if len(proven) - len(untried) < WITNESSES else []


class Retries:
    def __init__(self) -> None:
        self.due: OrderedDict[FailingTask, None] = OrderedDict()
        """Their pause is over, and an episode of theirs waits."""
        self._failing: dict[Task, FailingTask] = {}

    def of(self, task: Task) -> FailingTask | None:
        return self._failing.get(task) if self._failing else None

    @property
    def stubborn_failure(self) -> Failure | None:
        return next((each.failure for each in self._failing.values() if each.tries >= TRIES), None)

    def failed(self, slot: Slot, failure: Failure, now: float, limits: Limits) -> FailingTask:
        failing = self.of(slot.task)
        if failing is None:
            failing = self._failing[slot.task] = FailingTask(slot.task, now, failure, probe=slot)
        failing.failure = failure
        failing.workers.add(slot.worker)
        if slot is failing.probe:  # the others were begun with the first, and say nothing new
            failing.probe = None
            failing.failed_at = now
            failing.tries += 1
            longer = failing.pause * 2 or limits.outage_timeout * _FIRST_PAUSE
            failing.pause = min(longer, limits.outage_timeout * _LONGEST_PAUSE)
        return failing

    def succeeded(self, task: Task) -> list[PooledEpisode]:
        """Returns the episodes that waited for it."""
        failing = self.of(task)
        if failing is None:
            return []
        del self._failing[task]
        self.due.pop(failing, None)
        return list(failing.episodes)

    def probe_with(self, failing: FailingTask, slot: Slot) -> None:
        failing.probe = slot
        self.due.pop(failing, None)

    def discard(self, episode: PooledEpisode) -> None:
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
