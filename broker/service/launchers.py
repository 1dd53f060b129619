"""Chooses the launcher of each version of each bundle, and hands it the workers that outlived the last run."""

import asyncio
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any

from broker.console.options import LogOptions
from broker.episodes import Health
from broker.launchers.launched_workers import LaunchedWorkers
from broker.launchers.local import LocalLauncher
from broker.launchers.ray.dial_back import certificate_to_trust
from broker.launchers.ray.driver_link import check_address
from broker.launchers.ray.launcher import ID_PREFIX, RayLauncher
from broker.service.access import Access
from broker.service.state_dir import StateDir
from broker.settings.options import BrokerOptions, BundleTable
from broker.wire.channel import Credentials
from broker.workers.ray.needs import Needs
from broker.workers.scratch import Scratch
from broker.workers.worker import Assignment


class Launchers:
    def __init__(self, options: BrokerOptions, state: StateDir, access: Access) -> None:
        self.port = 0
        """The port that the broker listens on, once it does."""
        self._options = options
        self._state = state
        self._access = access
        self._survivors: dict[LaunchedWorkers, list[Scratch]] = {}
        self._on_ray: dict[LaunchedWorkers, RayLauncher] = {}
        self._certificate: bytes | None = None
        if options.ray:
            check_address(options.ray)
            self._certificate = certificate_to_trust(options)

    def check(self, bundles: Mapping[str, BundleTable]) -> None:
        """Raises `BrokerError` for settings that no worker could be launched with."""
        if self._options.ray:
            for table in bundles.values():
                Needs.of(table)

    async def take_over(self, versions: Sequence[LaunchedWorkers]) -> None:
        for workers in versions:
            _give_up_those_on_ray(workers)
        by_version = {(each.name, each.version.name): each for each in versions}
        for scratch in Scratch.all_in(self._state.workers):
            owner = scratch.owner()
            if owner and (heirs := by_version.get((owner.bundle, owner.version))):
                self._survivors.setdefault(heirs, []).append(scratch)
                heirs.adopt(scratch.worker_id)
            else:
                await asyncio.to_thread(scratch.reap)
                for workers in versions:
                    workers.exited(scratch.worker_id, "ended while the broker was away")

    def launch(self, workers: LaunchedWorkers, *, renews: bool) -> list[Coroutine[Any, Any, None]]:
        """Returns what keeps the version's workers running until `stop`."""
        options = self._options
        credentials = Credentials(self._access.worker_token, self._certificate)
        template = Assignment(
            id="",
            broker="",
            timeout=options.broker_timeout,
            credentials=credentials,
            bundle=workers.name,
            version=workers.version.name,
            max_memory_growth=options.max_memory_growth,
        )
        logs = LogOptions(log_level=options.log_level, log_json=options.log_json)
        here = replace(template, broker=self._state.socket, shares_state=True)
        survivors = self._survivors.pop(workers, [])
        root = self._state.workers
        local = LocalLauncher(workers, root, here, logs, survivors, renews=renews, spawns=not options.ray)
        if not options.ray:
            return [local.run()]
        self._on_ray[workers] = RayLauncher(workers, options, self.port, template, logs)
        return [local.run(), self._on_ray[workers].run()]

    def stop(self, workers: LaunchedWorkers) -> None:
        """This host's workers play on unless they have been dismissed. Those on Ray cannot."""
        self._on_ray.pop(workers, None)
        _give_up_those_on_ray(workers)
        workers.closing.set()

    def has_started(self, workers: LaunchedWorkers) -> bool:
        """Raises `BrokerError` if the bundle's launcher has given up."""
        if self._options.ray:
            return self._on_ray[workers].has_started()
        ready = sum(workers.health(worker_id) is Health.READY for worker_id in workers.ids())
        return ready >= workers.table.workers and not workers.awaits_temporary_worker


def _give_up_those_on_ray(workers: LaunchedWorkers) -> None:
    on_ray = [worker_id for worker_id in workers.ids() if worker_id.startswith(ID_PREFIX)]
    for worker_id in on_ray:  # first, or one's episodes would be replayed on the next
        workers.retire(worker_id)
    for worker_id in on_ray:
        workers.exited(worker_id, "ended with the broker that launched it")
