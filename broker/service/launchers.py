"""Chooses the launcher of each version of each bundle, and hands it the workers that outlived the last run."""

import asyncio
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from broker.console.options import LogOptions
from broker.service.access import Access
from broker.service.launched_workers import LaunchedWorkers
from broker.service.state_dir import StateDir
from broker.settings import BrokerOptions, BundleTable
from broker.wire.channel import Credentials
from broker.workers.launcher import Health
from broker.workers.local import LocalLauncher
from broker.workers.ray.dial_back import certificate_to_trust
from broker.workers.ray.driver_link import check_address
from broker.workers.ray.launcher import ID_PREFIX, RayLauncher
from broker.workers.ray.needs import Needs
from broker.workers.scratch import Owner, Scratch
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
        self.check({workers.name: workers.table for workers in versions})
        for workers in versions:
            _give_up_those_on_ray(workers)
        for scratch in Scratch.all_in(self._state.workers):
            owner = scratch.owner()
            heirs = _heirs_of(owner, versions) if owner and not self._options.ray else None
            if heirs:
                self._survivors.setdefault(heirs, []).append(scratch)
                heirs.adopt(scratch.worker_id)
            else:
                await asyncio.to_thread(scratch.reap)
                for workers in versions:
                    workers.exited(scratch.worker_id, "ended while the broker was away")

    async def launch(self, workers: LaunchedWorkers) -> Coroutine[Any, Any, None]:
        """Returns what keeps the bundle's workers running until it closes."""
        options = self._options
        credentials = Credentials(self._access.worker_token, self._certificate)
        template = Assignment("", "", options.broker_timeout, credentials, max_memory_growth=options.max_memory_growth)
        if options.ray:
            self._on_ray = {each: launcher for each, launcher in self._on_ray.items() if not each.closing.is_set()}
            self._on_ray[workers] = RayLauncher(workers, options, self.port, template)
            return self._on_ray[workers].run()
        logs = LogOptions(log_level=options.log_level, log_json=options.log_json)
        template = replace(template, broker=self._state.socket, shares_state=True)
        survivors = self._survivors.pop(workers, [])
        return LocalLauncher(workers, self._state.workers, template, logs, survivors, renews=options.hand_over).run()

    def hand_over(self, bundles: Iterable[LaunchedWorkers]) -> None:
        """Leaves this host's workers playing for the next broker. Those on Ray cannot outlive this one."""
        self._state.is_handed_over = True
        for workers in bundles:
            workers.is_handed_over = True
            _give_up_those_on_ray(workers)
            workers.closing.set()

    def has_started(self, workers: LaunchedWorkers) -> bool:
        """Raises `BrokerError` if the bundle's launcher has given up."""
        if self._options.ray:
            return self._on_ray[workers].has_started()
        ready = sum(workers.health(worker_id) is Health.READY for worker_id in workers.ids())
        return ready >= workers.table.workers and not workers.awaits_stand_in


def _heirs_of(survivor: Owner, versions: Sequence[LaunchedWorkers]) -> LaunchedWorkers | None:
    """One from before there were versions is offered the bundle's oldest, and is refused if its source differs."""
    ours = (each for each in versions if each.name == survivor.bundle)
    return next((each for each in ours if survivor.version in ("", each.version.name)), None)


def _give_up_those_on_ray(workers: LaunchedWorkers) -> None:
    for worker_id in workers.ids():
        if worker_id.startswith(ID_PREFIX):
            workers.exited(worker_id, "ended with the broker that launched it")
