"""One version's workers as their launcher sees them: `broker.workers.launcher.WorkerSet`, on the core and the clock."""

import asyncio
import math
import time

from broker.core.core import Core
from broker.core.workers import BundleWorkers
from broker.settings import BundleTable
from broker.sources.version import Version
from broker.workers.launcher import Health


class LaunchedWorkers:
    def __init__(self, core: Core, workers: BundleWorkers) -> None:
        self.closing = asyncio.Event()
        self.is_handed_over = False
        self._core = core
        self._workers = workers

    @property
    def name(self) -> str:
        return self._workers.served.name

    @property
    def table(self) -> BundleTable:
        return self._workers.served.table

    @property
    def version(self) -> Version:
        return self._workers.served.version

    @property
    def demand(self) -> int:
        return self._core.pool.demand(self._workers.served.pooled)

    @property
    def has_suspects(self) -> bool:
        return bool(self._workers.served.pooled.quarantine.companies)

    @property
    def failed_starts(self) -> int:
        return self._workers.failed_starts

    @property
    def start_failure(self) -> str:
        return self._workers.start_failure

    @property
    def server_is_down(self) -> bool:
        return self._workers.server_is_down

    @property
    def awaits_stand_in(self) -> bool:
        """It is on trial, no worker has opened it, and a hand-started one will try."""
        served = self._workers.served
        members = (member for each in self._core.versions_of(self.name) for member in each.members.values())
        return served.on_trial and not served.index and any(each.follows and each.worker.usable for each in members)

    def ids(self) -> list[str]:
        return list(self._workers.members)

    def health(self, worker_id: str) -> Health:
        return self._workers.health(worker_id)

    def held(self, worker_id: str) -> int:
        member = self._workers.members.get(worker_id)
        return len(member.worker.held) if member else 0

    def expect(self, worker_id: str, timeout: float = math.inf) -> None:
        self._workers.expect(worker_id, timeout)

    def adopt(self, worker_id: str) -> None:
        self._workers.adopt(worker_id)

    def retire(self, worker_id: str) -> None:
        self._core.retire_worker(self._workers, worker_id, time.monotonic())

    def exited(self, worker_id: str, cause: str) -> None:
        self._core.worker_exited(self._workers, worker_id, cause, time.monotonic())
