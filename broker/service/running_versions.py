"""Keeps the launchers and the state folder in step with the core's versions.

A version has its snapshot before it has a worker, and is on record before it takes an episode. When the core has
dropped it, its launcher ends and its snapshot is removed.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from functools import partial

from broker.core.core import Core
from broker.core.workers import BundleWorkers
from broker.episodes import BrokerError
from broker.service.launched_workers import LaunchedWorkers
from broker.service.launchers import Launchers
from broker.service.reading import read_aside
from broker.service.version_store import InUse, VersionStore
from broker.settings import BundleTable
from broker.sources.version import Version

FILES_TIMEOUT = 3600.0
_POLL_INTERVAL = 0.05

Tables = Mapping[str, BundleTable]

log = logging.getLogger(__name__)


async def read_versions(tables: Tables) -> dict[str, Version]:
    """As the sources now are."""
    found = {}
    for name, table in tables.items():
        found[name] = await read_aside(partial(Version.read, table.spec), table.source, FILES_TIMEOUT)
    return found


class RunningVersions:
    def __init__(self, core: Core, launchers: Launchers, store: VersionStore, tasks: asyncio.TaskGroup) -> None:
        self.launched: dict[BundleWorkers, LaunchedWorkers] = {}
        self.changing = asyncio.Lock()
        """Hold it around `roll_out`."""
        self._core = core
        self._launchers = launchers
        self._store = store
        self._tasks = tasks

    async def resume(self, tables: Tables) -> None:
        """Gives the core the versions that it starts with. None has a launcher before `start`."""
        for name, table in tables.items():
            for version in await read_aside(partial(self._store.resume, name, table.spec), table.source, FILES_TIMEOUT):
                workers = self._core.add_version(name, table, version)
                self._core.promote(workers)
                self.launched[workers] = LaunchedWorkers(self._core, workers)
        await self._tidy()

    async def start(self, is_ending: Callable[[], bool]) -> None:
        """Returns when each bundle's first workers are ready. A bundle whose server is down goes on trying."""
        for workers in [] if is_ending() else list(self.launched.values()):
            self._tasks.create_task(await self._launchers.launch(workers))
        bundles = [self.launched[workers] for workers in self._core.workers.values()]
        while not is_ending():
            down = [each for each in bundles if each.failed_starts and each.server_is_down]
            if not self._still_starting([each for each in bundles if each not in down] or down):
                for each in down:
                    message = "serving the other bundles until this one's server answers: %s"
                    log.warning(message, each.start_failure, extra={"bundle": each.name})
                return
            await asyncio.sleep(_POLL_INTERVAL)

    async def roll_out(self, tables: Tables, new: Mapping[str, Version], check: Callable[[str], None]) -> None:
        """All become current, or none. `check` hears of a bundle that is waited for, and may raise to give up."""
        trials: list[BundleWorkers] = []
        try:
            for name, version in new.items():
                kept = await self._keep(version)
                check(name)
                trials.append(self._core.add_version(name, tables[name], kept))
                await self._launch(trials[-1])
            while starting := self._still_starting([self.launched[workers] for workers in trials]):
                check(starting[0].name)
                await asyncio.sleep(_POLL_INTERVAL)
            await asyncio.to_thread(self._store.record, self._in_use(trials))
        except BaseException:
            self._core.reject(trials, time.monotonic())
            self.end_dropped()
            raise
        for workers in trials:
            self._core.promote(workers)

    def end_dropped(self) -> None:
        for workers in self.launched.keys() - set(self._core.versions):
            self.launched.pop(workers).closing.set()
            self._tasks.create_task(self._tidy())

    async def forget(self) -> None:
        """After a drain, so that the next broker reads the sources afresh."""
        await asyncio.to_thread(self._store.clear)

    async def _keep(self, version: Version) -> Version:
        """With its snapshot, which bundles of one version share."""
        for workers in self._core.versions:
            if workers.served.version == version:
                return workers.served.version
        return await read_aside(partial(self._store.keep, version), version.spec.source, FILES_TIMEOUT)

    async def _launch(self, workers: BundleWorkers) -> None:
        if workers not in self.launched:  # else it was current before, and still has episodes
            self.launched[workers] = LaunchedWorkers(self._core, workers)
            self._tasks.create_task(await self._launchers.launch(self.launched[workers]))

    def _still_starting(self, versions: list[LaunchedWorkers]) -> list[LaunchedWorkers]:
        """Raises `BrokerError` if a worker of one of them has failed to start."""
        starting = [each for each in versions if not self._launchers.has_started(each)]
        for each in starting:
            if each.failed_starts:
                raise BrokerError(f'bundle "{each.name}": {each.start_failure}')
        return starting

    def _in_use(self, trials: list[BundleWorkers]) -> InUse:
        """As it will be once those are promoted."""
        in_use = {}
        for name, current in (self._core.workers | {each.served.name: each for each in trials}).items():
            earlier = [each for each in self._core.versions_of(name) if each is not current]
            in_use[name] = [each.served.version for each in (*earlier, current)]
        return in_use

    async def _tidy(self) -> None:
        async with self.changing:
            if not self._core.draining:
                in_use = self._in_use([])
                await asyncio.to_thread(self._store.record, in_use)
                await asyncio.to_thread(self._store.remove_all_but, in_use)
