"""How a bundle holds back when its source fails or is full, and how it finds out that the trouble is over."""

import math

from broker.episodes import Failure, Task

FAILURES_TO_TRIP = 5
TASKS_TO_BLAME_BUNDLE = 3
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 30.0
PROBE_INTERVAL = 0.25


class Breaker:
    """Fails episodes fast after a run of failed deploys.

    GRPO deploys one task many times in a row, so a run of failures counts against its tasks alone until it spans
    several. After a pause one deploy is let through, and any success ends the run.
    """

    def __init__(self) -> None:
        self.failure: Failure | None = None
        """The last cause, while tripped."""
        self._run = 0
        self._tasks: set[Task] = set()
        self._pause = 0.0
        self._until = -math.inf

    def succeeded(self) -> None:
        self.failure = None
        self._run = 0
        self._tasks.clear()
        self._pause = 0.0
        self._until = -math.inf

    def failed(self, task: Task, failure: Failure, now: float) -> None:
        self._run += 1
        if len(self._tasks) < TASKS_TO_BLAME_BUNDLE:
            self._tasks.add(task)
        if self._run >= FAILURES_TO_TRIP:
            self.failure = Failure(failure.kind, f"deploys keep failing. The last cause: {failure.reason}")
            if now >= self._until:
                self._pause = min(LONGEST_PAUSE, self._pause * 2 or FIRST_PAUSE)
                self._until = now + self._pause

    def refusal(self, task: Task, now: float) -> Failure | None:
        paused = now < self._until and (self._blames_bundle or task in self._tasks)
        return self.failure if paused else None

    def is_probing(self, now: float) -> bool:
        return self.failure is not None and self._blames_bundle and now >= self._until

    @property
    def _blames_bundle(self) -> bool:
        return len(self._tasks) >= TASKS_TO_BLAME_BUNDLE


class Ceiling:
    """How many episodes a source that said "full" will take. It creeps up until the source stops saying so."""

    def __init__(self) -> None:
        self.slots: float = math.inf
        self._changed = 0.0

    def lower(self, slots: int, now: float) -> None:
        self.slots = min(self.slots, slots)
        self._changed = now

    def probe(self, capacity: float, now: float) -> None:
        if self.slots < math.inf and now - self._changed >= PROBE_INTERVAL:
            self.slots += 1 + self.slots // 4
            self._changed = now
            if self.slots >= capacity:
                self.slots = math.inf
