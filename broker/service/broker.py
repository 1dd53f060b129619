"""The broker's life: taking up its bundles and the last run's episodes, keeping time, reloading, and ending."""

import asyncio
import contextlib
import logging
import math
import socket
import time
from collections.abc import Awaitable, Callable

from broker.console.text import describe
from broker.core.core import Core
from broker.core.recovery import LastRun
from broker.episodes import BrokerError
from broker.journal.writer import LINGER, Journal
from broker.service.changes import changes
from broker.service.cpu import CpuWatch
from broker.service.launchers import Launchers
from broker.service.reading import read_aside
from broker.service.running_versions import RunningVersions, read_versions
from broker.service.version_store import VersionStore
from broker.settings import BrokerOptions, Settings
from broker.sources.version import Version
from broker.wire import broker_pb2 as pb
from broker.workers.worker import TEARDOWN_TIMEOUT

_TICK = LINGER / 2
CONFIG_TIMEOUT = 10.0
_RELOADABLE = {"total_capacity", "drain_timeout", "job_timeout"}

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
        self._tasks = asyncio.TaskGroup()
        self._versions = RunningVersions(self.core, launchers, store, self._tasks)
        self._rereading = asyncio.Lock()
        self._started = False
        self._deadline = math.inf
        self._hands_over = False

    def status(self) -> pb.StatusResponse:
        status = self.core.status(time.monotonic())
        status.at = time.time()
        return status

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
        # First, so that a journal which is refused leaves the whole state folder as it is.
        last_run = LastRun(self.journal.open_episodes(), self.journal.whole_since(), time.time())
        await self._versions.resume(self._settings.bundles)
        failure: BrokerError | None = None
        async with self._tasks as tasks:
            tasks.create_task(self.journal.run(lambda: self.core.committed(time.monotonic())))
            clock = tasks.create_task(self._keep_time())
            self.core.configure(self._settings)
            try:
                self.core.recover(last_run, time.monotonic())
                del last_run  # it holds every open episode's entries, and this frame lives as long as the broker
                await self._launchers.take_over(list(self._versions.launched.values()))
                await listening()
                await self._versions.start(self._is_ending)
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

    async def reload(self) -> list[str]:
        """Takes up the config and the bundles' files, and says what changed. After a `BrokerError`, nothing has."""
        try:
            changed = await self._reload()
        except BrokerError as error:
            log.error("kept the old config: %s", error)
            self.core.reload_refused(time.monotonic())
            raise
        except Exception as error:
            log.exception("kept the old config")
            self.core.reload_refused(time.monotonic())
            raise BrokerError(f"the reload failed: {describe(error)}. The broker's log has the traceback.") from error
        summary = ". ".join(changed) or "nothing has changed"
        log.info("reloaded the config: %s", summary)
        self.core.reloaded(summary, time.monotonic())
        return changed

    async def _reload(self) -> list[str]:
        async with self._rereading:
            settings = await read_aside(self._reread, "the config", CONFIG_TIMEOUT)
        self._check_reloadable(settings)
        found = await read_versions(settings.bundles)
        self._newest = settings, found

        def check(bundle: str) -> None:
            """A version that hangs does not hold up newer ones, or the broker's end."""
            self._check_reloadable(settings)
            if (settings, found) != self._newest:
                raise BrokerError(f'bundle "{bundle}" had not started when a newer config was reloaded.')

        async with self._versions.changing:
            self._check_reloadable(settings)  # again, since another reload may have come first
            current = {name: self.core.bundles[name].version for name in self._settings.bundles}
            new = {name: version for name, version in found.items() if version != current.get(name)}
            await self._versions.roll_out(settings.bundles, new, check)
            changed = changes(self._settings, settings, current, found)
            self._settings = settings
            self.core.configure(settings)
        return changed

    def _check_reloadable(self, settings: Settings) -> None:
        if self._is_ending() or not self._started:
            raise BrokerError("the broker is starting or shutting down, and cannot reload now.")
        for name in sorted(BrokerOptions.model_fields.keys() - _RELOADABLE):
            if getattr(settings.options, name) != getattr(self._settings.options, name):
                raise BrokerError(f"{name.replace('_', '-')} cannot change without a restart. Put it back, or restart.")
        self._launchers.check(settings.bundles)

    async def _keep_time(self) -> None:
        cpu = CpuWatch()
        this_host = frozenset([socket.gethostname()])
        while True:
            await asyncio.sleep(_TICK)
            self.core.busy_hosts = this_host if cpu.is_short(time.monotonic()) else frozenset()
            self.core.tick(_TICK, time.monotonic())
            self._versions.end_dropped()
            self.journal.nudge()

    def _is_ending(self) -> bool:
        return self.core.draining or self._hands_over

    def _can_hand_over(self) -> bool:
        """Not once the journal has failed: the next broker would mask every episode, and a drain saves some."""
        return self._settings.options.hand_over and not self.journal.error

    async def _hand_over(self, hang_up: Callable[[], Awaitable[None]]) -> None:
        """To clients and workers it is a crash. But the journal is whole, so the next broker has nothing to guess."""
        await hang_up()
        self._launchers.hand_over(self._versions.launched.values())
        log.info("left %d open episodes to the next broker", self.core.open_episodes)

    async def _wind_down(self) -> None:
        await _until(lambda: not self.core.open_episodes or time.monotonic() >= self._deadline)
        self.core.mask_all(time.monotonic())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TEARDOWN_TIMEOUT):
                await _until(lambda: not self.core.pool.held)
        self.core.close(time.monotonic())
        for workers in self._versions.launched.values():
            workers.closing.set()
        await self._versions.forget()


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(_TICK)
