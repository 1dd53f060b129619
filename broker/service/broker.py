"""The broker's life: taking up its bundles and the last run's episodes, keeping time, reloading, and draining."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial

from broker.console.text import describe
from broker.core.core import Core
from broker.core.recovery import LastRun
from broker.core.workers import BundleWorkers
from broker.episodes import BrokerError
from broker.journal.writer import LINGER, Journal
from broker.service.changes import changes
from broker.service.launched_workers import LaunchedWorkers
from broker.service.launchers import Launchers
from broker.service.reading import read_aside
from broker.service.version_store import InUse, VersionStore
from broker.settings import BrokerOptions, Settings
from broker.sources.version import Version
from broker.wire import broker_pb2 as pb
from broker.workers.worker import TEARDOWN_TIMEOUT

_TICK = LINGER / 2
CONFIG_TIMEOUT = 10.0
DIGEST_TIMEOUT = 3600.0
_RELOADABLE = {"total_capacity", "drain_timeout"}

log = logging.getLogger(__name__)


class Broker:
    def __init__(
        self,
        settings: Settings,
        reread: Callable[[], Settings],
        journal: Journal,
        launchers: Launchers,
        store: VersionStore,
    ) -> None:
        self.journal = journal
        self.core = Core(journal, settings.options.worker_timeout, epoch=time.time_ns())
        self._settings = settings
        self._newest: tuple[Settings, dict[str, Version]] | None = None
        """The last that were read and found valid. They may not be in force."""
        self._reread = reread
        self._launchers = launchers
        self._store = store
        self._launched: dict[BundleWorkers, LaunchedWorkers] = {}
        self._tasks = asyncio.TaskGroup()
        self._rereading = asyncio.Lock()
        self._reloading = asyncio.Lock()
        self._started = False
        self._deadline = math.inf

    def status(self) -> pb.StatusResponse:
        return self.core.status(time.monotonic())

    def drain(self, timeout: float | None = None) -> None:
        if timeout is None:
            timeout = self._settings.options.drain_timeout
        self._deadline = min(self._deadline, time.monotonic() + timeout)
        if not self.core.draining and self.core.open_episodes and timeout:
            log.info("draining: %d open episodes have %g s to finish", self.core.open_episodes, timeout)
        self.core.drain()

    async def run(self, listening: Callable[[], Awaitable[None]], serving: Callable[[bool], Awaitable[None]]) -> None:
        """Serves until drained. `listening` starts the servers; `serving` hears when admission begins and ends."""
        resumed = await self._resume()
        failure: BrokerError | None = None
        async with self._tasks as tasks:
            tasks.create_task(self.journal.run(lambda: self.core.committed(time.monotonic())))
            clock = tasks.create_task(self._keep_time())
            for name, versions in resumed.items():
                for version in versions:
                    self.core.promote(self.core.add_version(name, self._settings.bundles[name], version))
            self.core.configure(self._settings)
            try:
                last_run = LastRun(self.journal.open_episodes(), self.journal.whole_since(), time.time())
                self.core.recover(last_run, time.monotonic())
                del last_run  # it holds every open episode's entries, and this frame lives as long as the broker
                self._launched = {workers: LaunchedWorkers(self.core, workers) for workers in self.core.versions}
                await self._launchers.take_over(list(self._launched.values()))
                await listening()
                await self._start()
                if not self.core.draining:
                    self._started = True
                    await serving(True)
                await _until(lambda: self.core.draining)
                await serving(False)
            except BrokerError as error:
                failure = error
                self.drain(0)
            await self._wind_down()
            await asyncio.to_thread(self._store.clear)
            clock.cancel()
            self.journal.close()
        if failure:
            raise failure

    async def reload(self) -> list[str]:
        """Takes up the config and the bundles' files, and says what changed. After a `BrokerError`, nothing has."""
        try:
            changed = await self._reload()
        except BrokerError as error:
            log.error("kept the old config: %s", error)
            raise
        except Exception as error:
            log.exception("kept the old config")
            raise BrokerError(f"the reload failed: {describe(error)}. The broker's log has the traceback.") from error
        log.info("reloaded the config: %s", ". ".join(changed) or "nothing has changed")
        return changed

    async def _reload(self) -> list[str]:
        async with self._rereading:
            settings = await read_aside(self._reread, "the config", CONFIG_TIMEOUT)
        self._check_reloadable(settings)
        found = {}
        for name, table in settings.bundles.items():
            found[name] = await read_aside(partial(Version.read, table.spec), table.source, DIGEST_TIMEOUT)
        self._newest = settings, found
        async with self._reloading:
            self._check_reloadable(settings)  # again, since another reload may have come first
            current = {name: served.version for name, served in self.core.bundles.items()}
            changed = changes(self._settings, settings, current, found)
            for workers in await self._try_out(settings, found):
                self.core.promote(workers)
            self._settings = settings
            self.core.configure(settings)
        return changed

    async def _try_out(self, settings: Settings, found: dict[str, Version]) -> list[BundleWorkers]:
        """Returns the new versions, once they have started and are on record. One that hangs gives way to a newer."""
        trials = []
        try:
            kept = await self._keep(found)
            self._check_reloadable(settings)
            for name, version in kept.items():
                if name not in self._settings.bundles or self.core.bundles[name].version != version:
                    trials.append(self.core.add_version(name, settings.bundles[name], version))
            for workers in trials:
                if workers not in self._launched:
                    self._launched[workers] = LaunchedWorkers(self.core, workers)
                    self._tasks.create_task(await self._launchers.launch(self._launched[workers]))
            launched = [self._launched[workers] for workers in trials]
            while starting := [each for each in launched if not self._has_started(each)]:
                self._check_reloadable(settings)
                if (settings, found) != self._newest:
                    raise BrokerError(f'bundle "{starting[0].name}" had not started when a newer config was reloaded.')
                await asyncio.sleep(_TICK)
            await asyncio.to_thread(self._store.record, self._in_use(trials))
        except BaseException:
            self.core.reject(trials, time.monotonic())
            self._end_launchers_of_dropped()
            raise
        return trials

    def _check_reloadable(self, settings: Settings) -> None:
        if self.core.draining or not self._started:
            raise BrokerError("the broker is starting or shutting down, and cannot reload now.")
        for name in sorted(BrokerOptions.model_fields.keys() - _RELOADABLE):
            if getattr(settings.options, name) != getattr(self._settings.options, name):
                raise BrokerError(f"{name.replace('_', '-')} cannot change without a restart. Put it back, or restart.")
        self._launchers.check(settings.bundles)

    async def _keep(self, found: dict[str, Version]) -> dict[str, Version]:
        """Each with its snapshot. Bundles of one version share it."""
        kept = {workers.served.version: workers.served.version for workers in self.core.versions}
        for version in found.values():
            if version not in kept:
                kept[version] = await read_aside(
                    partial(self._store.keep, version), version.spec.source, DIGEST_TIMEOUT
                )
        return {name: kept[version] for name, version in found.items()}

    async def _resume(self) -> InUse:
        resumed = {}
        for name, table in self._settings.bundles.items():
            resumed[name] = await read_aside(
                partial(self._store.resume, name, table.spec), table.source, DIGEST_TIMEOUT
            )
        await asyncio.to_thread(self._store.record, resumed)
        await asyncio.to_thread(self._store.remove_all_but, resumed)
        return resumed

    async def _start(self) -> None:
        """Returns when each bundle's first workers are ready. A bundle whose server is down goes on trying."""
        for workers in list(self._launched.values()):
            self._tasks.create_task(await self._launchers.launch(workers))
        bundles = [self._launched[workers] for workers in self.core.workers.values()]
        while not self.core.draining:
            down = [each for each in bundles if each.failed_starts and each.server_is_down]
            needed = [each for each in bundles if each not in down] or down
            starting = [each for each in needed if not self._has_started(each)]
            if not starting:
                for each in down:
                    message = "serving the other bundles until this one's server answers: %s"
                    log.warning(message, each.start_failure, extra={"bundle": each.name})
                return
            await asyncio.sleep(_TICK)

    def _has_started(self, workers: LaunchedWorkers) -> bool:
        """Raises `BrokerError` if a worker has failed to."""
        if self._launchers.has_started(workers):
            return True
        if workers.failed_starts:
            raise BrokerError(f'bundle "{workers.name}": {workers.start_failure}')
        return False

    def _in_use(self, trials: list[BundleWorkers]) -> InUse:
        """As it will be once those are promoted."""
        current = self.core.workers | {workers.served.name: workers for workers in trials}
        return {
            name: [each.served.version for each in sorted(self.core.versions_of(name), key=lambda each: each is last)]
            for name, last in current.items()
        }

    async def _tidy(self) -> None:
        """Forgets the versions that have gone, and removes their snapshots."""
        async with self._reloading:
            if not self.core.draining:
                in_use = self._in_use([])
                await asyncio.to_thread(self._store.record, in_use)
                await asyncio.to_thread(self._store.remove_all_but, in_use)

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            self.core.tick(_TICK, time.monotonic())
            self._end_launchers_of_dropped()
            self.journal.nudge()

    def _end_launchers_of_dropped(self) -> None:
        for workers in self._launched.keys() - set(self.core.versions):
            self._launched.pop(workers).closing.set()
            self._tasks.create_task(self._tidy())

    async def _wind_down(self) -> None:
        await _until(lambda: not self.core.open_episodes or time.monotonic() >= self._deadline)
        self.core.mask_all(time.monotonic())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TEARDOWN_TIMEOUT):
                await _until(lambda: not self.core.pool.held)
        self.core.close(time.monotonic())
        for workers in self._launched.values():
            workers.closing.set()


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(_TICK)
