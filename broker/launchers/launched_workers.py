"""One version's workers as their launcher sees them, and the rules that every launcher follows."""

import asyncio
import math
import time
from collections.abc import Iterable

from broker.core.core import Core
from broker.core.workers import BundleWorkers
from broker.episodes import Health
from broker.settings.options import BundleTable

POLL_INTERVAL = 0.1
DIAL_TIMEOUT = 120.0
"""Seconds that a launched worker has to dial in."""
EXIT_GRACE = 3.0
"""Seconds that a worker which is `GONE` has to end by itself."""
LEAVING = (Health.DRAINING, Health.GONE)


class ExitGrace:
    """Times one worker's `EXIT_GRACE`. A worker that comes back has all of it again."""

    def __init__(self) -> None:
        self._gone_since = math.inf

    def has_run_out(self, health: Health, now: float) -> bool:
        """Ask at every poll, whatever the health."""
        self._gone_since = min(self._gone_since, now) if health is Health.GONE else math.inf
        return now - self._gone_since > EXIT_GRACE


class LaunchedWorkers:
    def __init__(self, core: Core, workers: BundleWorkers) -> None:
        self.name = workers.served.name
        self.version = workers.served.version
        self.closing = asyncio.Event()
        """The launcher then returns, once those that are `GONE` have ended. Any others are for the next broker."""
        self._core = core
        self._workers = workers
        self._exited_at = 0.0

    @property
    def table(self) -> BundleTable:
        """The bundle's settings now. A reload may change them."""
        table = self._workers.served.table
        needed = self._workers.needed() if self.is_finishing else table.workers
        if needed >= table.workers:
            return table
        return table.model_copy(update={"workers": needed, "max_workers": table.max_workers or table.workers})

    @property
    def is_finishing(self) -> bool:
        """It takes no new episodes, and `table.workers` is no more than its open ones need."""
        return self._core.is_finishing(self._workers)

    @property
    def added(self) -> int:
        """Workers that it should have beyond `table.workers`, since those have filled their cores."""
        return 0 if self.is_finishing else self._workers.added

    @property
    def demand(self) -> int:
        """Slots that the bundle would hold if it had the workers."""
        return self._core.pool.demand(self._workers.served.pooled)

    @property
    def has_suspects(self) -> bool:
        """Episodes that may kill workers are in quarantine, and want a worker of their own."""
        return bool(self._workers.served.pooled.quarantine.companies)

    @property
    def failed_starts(self) -> int:
        return self._workers.failed_starts

    @property
    def restart_pause(self) -> float:
        """Seconds from one failed start to the next try: 0.5, 1, 2 and so on, up to 10."""
        if not self.failed_starts:
            return 0.0
        return min(10.0, 0.25 * 2.0 ** min(self.failed_starts, 10))

    def may_launch(self, healths: Iterable[Health]) -> bool:
        """After a failed start, not until its process has ended and the pause is over. `healths` are the launcher's."""
        pausing = time.monotonic() - self._exited_at < self.restart_pause
        return not (self.failed_starts and (pausing or Health.GONE in healths))

    @property
    def awaits_temporary_worker(self) -> bool:
        """It is on trial, no worker has opened it, and a hand-started one will try."""
        served = self._workers.served
        members = (member for each in self._core.versions_of(self.name) for member in each.members.values())
        return served.on_trial and not served.index and any(each.follows and each.worker.usable for each in members)

    def ids(self) -> list[str]:
        return list(self._workers.members)

    def health(self, worker_id: str) -> Health:
        return self._workers.health(worker_id)

    def held(self, worker_id: str) -> int:
        """How many of the worker's slots are in use."""
        member = self._workers.members.get(worker_id)
        return len(member.worker.held) if member else 0

    def expect(self, worker_id: str) -> None:
        self._workers.expect(worker_id, DIAL_TIMEOUT)

    def adopt(self, worker_id: str) -> None:
        self._workers.adopt(worker_id)

    def retire(self, worker_id: str) -> None:
        self._core.retire_worker(self._workers, worker_id, time.monotonic())

    def exited(self, worker_id: str, cause: str) -> None:
        """The worker's process has ended. `cause` follows "it", as in "was killed by signal 9"."""
        self._exited_at = time.monotonic()
        self._core.worker_exited(self._workers, worker_id, cause, time.monotonic())
