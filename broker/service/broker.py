"""The broker's life: taking up its bundles and the last run's episodes, keeping time, reloading, and ending."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable

from broker.console.text import describe
from broker.core.core import Core
from broker.core.recovery import LastRun
from broker.episodes import BrokerError
from broker.journal.writer import LINGER, Journal
from broker.service.launched_workers import LaunchedWorkers
from broker.service.launchers import Launchers
from broker.service.reading import read_aside
from broker.settings import BrokerOptions, Settings
from broker.wire import broker_pb2 as pb
from broker.workers.worker import TEARDOWN_TIMEOUT

_TICK = LINGER / 2
CONFIG_TIMEOUT = 10.0
DIGEST_TIMEOUT = 3600.0
_RELOADABLE = {"total_capacity", "drain_timeout", "job_timeout"}

log = logging.getLogger(__name__)


class Broker:
    def __init__(
        self, settings: Settings, reread: Callable[[], Settings], journal: Journal, launchers: Launchers
    ) -> None:
        self.journal = journal
        self.core = Core(journal, settings.options.worker_timeout, epoch=time.time_ns())
        self._settings = settings
        self._newest = settings
        """The last that were read and found valid. They may not be in force."""
        self._reread = reread
        self._launchers = launchers
        self._launched: dict[str, LaunchedWorkers] = {}
        self._tasks = asyncio.TaskGroup()
        self._rereading = asyncio.Lock()
        self._reloading = asyncio.Lock()
        self._started = False
        self._deadline = math.inf
        self._hands_over = False

    def status(self) -> pb.StatusResponse:
        return self.core.status(time.monotonic())

    def drain(self, timeout: float | None = None) -> None:
        if timeout is None:
            timeout = self._settings.options.drain_timeout
        self._deadline = min(self._deadline, time.monotonic() + timeout)
        if not self.core.draining and self.core.open_episodes and timeout:
            log.info("draining: %d open episodes have %g s to finish", self.core.open_episodes, timeout)
        self.core.drain()

    def terminate(self) -> None:
        """What SIGTERM does."""
        if self.core.draining:
            self.drain(0)
        elif self._can_hand_over():
            self._hands_over = True
        else:
            self.drain()

    async def run(
        self,
        listening: Callable[[], Awaitable[None]],
        serving: Callable[[bool], Awaitable[None]],
        hang_up: Callable[[], Awaitable[None]],
    ) -> None:
        """Serves until it is drained or has handed over.

        `listening` starts the servers, `serving` hears when admission begins and ends, and `hang_up` ends every stream.
        """
        digests = await self._digests(self._settings)
        failure: BrokerError | None = None
        async with self._tasks as tasks:
            tasks.create_task(self.journal.run(lambda: self.core.committed(time.monotonic())))
            clock = tasks.create_task(self._keep_time())
            added = [self._add(name, self._settings, digest) for name, digest in digests.items()]
            self.core.configure(self._settings)
            try:
                last_run = LastRun(self.journal.open_episodes(), self.journal.whole_since(), time.time())
                self.core.recover(last_run, time.monotonic())
                del last_run  # it holds every open episode's entries, and this frame lives as long as the broker
                await self._launchers.take_over(self._launched)
                await listening()
                await self._launch(added, self._settings)
                if not self._is_ending():
                    self._started = True
                    await serving(True)
                await _until(self._is_ending)
                await serving(False)
            except BrokerError as error:
                failure = error
                # An upgrade that cannot start must not cost the episodes that it was handed.
                self._hands_over = bool(self.core.open_episodes) and self._can_hand_over()
                if not self._hands_over:
                    self.drain(0)
            if self.core.draining:
                await self._wind_down()
                clock.cancel()
            else:
                clock.cancel()
                await self._hand_over(hang_up)
            self.journal.close()
        if failure:
            raise failure

    async def reload(self) -> None:
        """Takes up the config as it now is, or raises `BrokerError` and changes nothing."""
        try:
            await self._reload()
        except BrokerError as error:
            log.error("kept the old config: %s", error)
            raise
        except Exception as error:
            log.exception("kept the old config")
            raise BrokerError(f"the reload failed: {describe(error)}. The broker's log has the traceback.") from error
        log.info("reloaded the config")

    async def _reload(self) -> None:
        async with self._rereading:
            settings = await read_aside(self._reread, "the config", CONFIG_TIMEOUT)
        self._check_reloadable(settings)
        self._newest = settings
        async with self._reloading:
            self._check_reloadable(settings)  # again, since another reload may have come first
            digests = await self._digests(settings)
            added = [self._add(name, settings, digest) for name, digest in digests.items()]
            try:
                await self._launch(added, settings)
            except BaseException:
                self.core.abort_bundles(digests, time.monotonic())
                self._end_launchers_of_dropped()
                raise
            self._settings = settings
            self.core.configure(settings)

    def _check_reloadable(self, settings: Settings) -> None:
        if self._is_ending() or not self._started:
            raise BrokerError("the broker is starting or shutting down, and cannot reload now.")
        for name in sorted(BrokerOptions.model_fields.keys() - _RELOADABLE):
            if getattr(settings.options, name) != getattr(self._settings.options, name):
                raise BrokerError(f"{name.replace('_', '-')} cannot change without a restart. Put it back, or restart.")
        for name, table in settings.bundles.items():
            if name in self.core.bundles and table.spec != self.core.bundles[name].table.spec:
                raise BrokerError(
                    f'the source, sandbox or reward of "{name}" has changed, or its lane. Serve it under a new name.'
                )
        self._launchers.check(settings.bundles)

    async def _digests(self, settings: Settings) -> dict[str, str]:
        """Of the bundles that are new."""
        new = {name: table for name, table in settings.bundles.items() if name not in self.core.bundles}
        return {name: await read_aside(table.spec.digest, table.source, DIGEST_TIMEOUT) for name, table in new.items()}

    def _add(self, name: str, settings: Settings, digest: str) -> LaunchedWorkers:
        workers = self.core.add_bundle(name, settings.bundles[name], digest)
        self._launched[name] = LaunchedWorkers(self.core, workers)
        return self._launched[name]

    async def _launch(self, added: list[LaunchedWorkers], settings: Settings) -> None:
        """Returns when each bundle's first workers are ready. One that hangs does not hold up newer settings."""
        if self._is_ending():
            return
        for workers in added:
            self._tasks.create_task(await self._launchers.launch(workers))
        for workers in added:
            while not (self._is_ending() or self._launchers.has_started(workers)):
                if workers.failed_starts:
                    raise BrokerError(f'bundle "{workers.name}": {workers.start_failure}')
                if settings != self._newest:
                    raise BrokerError(f'bundle "{workers.name}" had not started when a newer config was reloaded.')
                await asyncio.sleep(_TICK)

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            self.core.tick(_TICK, time.monotonic())
            self._end_launchers_of_dropped()
            self.journal.nudge()

    def _end_launchers_of_dropped(self) -> None:
        for name in self._launched.keys() - self.core.bundles.keys():
            self._launched.pop(name).closing.set()

    def _is_ending(self) -> bool:
        return self.core.draining or self._hands_over

    def _can_hand_over(self) -> bool:
        """Not once the journal has failed: the next broker would mask every episode, and a drain saves some."""
        return self._settings.options.hand_over and not self.journal.error

    async def _hand_over(self, hang_up: Callable[[], Awaitable[None]]) -> None:
        """To clients and workers it is a crash. But the journal is whole, so the next broker has nothing to guess."""
        await hang_up()
        self._launchers.hand_over(self._launched.values())
        log.info("left %d open episodes to the next broker", self.core.open_episodes)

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
