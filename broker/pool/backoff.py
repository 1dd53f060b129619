"""How a bundle holds back when its source fails or is full, and how it finds out that the trouble is over."""

import math

TASKS_TO_TRIP = 5
PROBE_INTERVAL = 0.25
_PAUSE = 1 / 32
"""Between a tripped worker's deploys, as a part of `outage_timeout`."""


class Breaker:
    """Holds the queue back from a worker on which one task after another fails to deploy.

    Only a task's first failure counts, so that a broken task says little of the worker. A tripped worker tries a new
    task now and then, and any success ends the run. So does `outage_timeout` without a failure.
    """

    def __init__(self) -> None:
        self.has_lasted = False
        """The last deploy that failed was tried `outage_timeout` or more after the first failure."""
        self._has_succeeded = False
        self._tasks = 0
        self._since = 0.0
        self._failed_at = -math.inf
        self._deployed_at = -math.inf

    def deploying(self, now: float) -> None:
        self._deployed_at = now

    @property
    def is_proven(self) -> bool:
        """It has deployed, and has not tripped since. So its failure says something of a task."""
        return self._has_succeeded and not self.is_failing

    @property
    def is_failing(self) -> bool:
        """It has tripped, however long ago, and has not deployed since."""
        return self._tasks >= TASKS_TO_TRIP

    def succeeded(self) -> None:
        self._has_succeeded = True
        self._tasks = 0

    def failed(self, tried_at: float, now: float, outage_timeout: float) -> None:
        if not self._tasks or tried_at - self._failed_at > outage_timeout:
            self._tasks = 0
            self._since = now
        self._tasks += 1
        self._failed_at = now
        self.has_lasted = tried_at - self._since >= outage_timeout

    def is_tripped(self, now: float, outage_timeout: float) -> bool:
        return self.is_failing and now - self._failed_at < outage_timeout

    def is_pausing(self, now: float, outage_timeout: float) -> bool:
        return self.is_tripped(now, outage_timeout) and now - self._deployed_at < outage_timeout * _PAUSE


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
