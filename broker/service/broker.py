"""The broker's life: taking up its bundles and the last run's episodes, keeping time, reloading, and draining."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable

from broker.episodes import BrokerError, Failure, Kind
from broker.journal.writer import LINGER, Journal
from broker.pool.pool import Pool
from broker.pool.queue import Share
from broker.service.bundles import Bundles, Served
from broker.service.clients import Clients
from broker.service.conductor import Conductor
from broker.service.launchers import Launchers
from broker.service.recovery import recover
from broker.service.roster import Roster
from broker.service.status import note_limit, status_of
from broker.settings import BrokerOptions, Settings
from broker.wire import broker_pb2 as pb
from broker.workers.worker import TEARDOWN_TIMEOUT

_TICK = LINGER / 2
_RELOADABLE = {"total_capacity", "drain_timeout"}

log = logging.getLogger(__name__)


class Broker:
    def __init__(
        self, settings: Settings, reread: Callable[[], Settings], journal: Journal, launchers: Launchers
    ) -> None:
        self.settings = settings
        self.journal = journal
        self.pool = Pool(epoch=time.time_ns())
        self.conductor = Conductor(self.pool, journal)
        self.bundles = Bundles()
        self.rosters: dict[str, Roster] = {}
        self.clients = Clients(self.conductor, self.bundles)
        self._reread = reread
        self._launchers = launchers
        self._tasks = asyncio.TaskGroup()
        self._reloading = asyncio.Lock()
        self._started = False
        self._deadline = math.inf

    def status(self) -> pb.StatusResponse:
        return status_of(self.conductor, self.rosters.values(), draining=self.clients.draining)

    def drain(self, timeout: float | None = None) -> None:
        timeout = self.settings.options.drain_timeout if timeout is None else timeout
        self._deadline = min(self._deadline, time.monotonic() + timeout)
        if not self.clients.draining and self.conductor.plays and timeout:
            log.info("draining: %d open episodes have %g s to finish", len(self.conductor.plays), timeout)
        self.clients.draining = True

    async def run(self, listening: Callable[[], Awaitable[None]], serving: Callable[[bool], Awaitable[None]]) -> None:
        """Serves until drained. `listening` starts the servers; `serving` hears when admission begins and ends."""
        digests = await self._digests(self.settings)
        failure: BrokerError | None = None
        async with self._tasks as tasks:
            tasks.create_task(self.journal.run())
            clock = tasks.create_task(self._keep_time())
            added = [self._add(name, self.settings, digest) for name, digest in digests.items()]
            self._configure(self.settings)
            try:
                recover(self.conductor, self.rosters, self.settings.options.worker_timeout)
                await self._launchers.take_over(self.rosters)
                await listening()
                await self._launch(added)
                if not self.clients.draining:
                    self._started = True
                    await serving(True)
                await _until(lambda: self.clients.draining)
                await serving(False)
            except BrokerError as error:
                failure = error
                self.drain(0)
            await self._wind_down()
            clock.cancel()
            self.journal.close()
        if failure:
            raise failure

    async def reload(self) -> None:
        """Takes up the config as it now is, or raises `BrokerError` and changes nothing."""
        async with self._reloading:
            settings = self._reread()
            self._check_reloadable(settings)
            digests = await self._digests(settings)
            added = [self._add(name, settings, digest) for name, digest in digests.items()]
            try:
                await self._launch(added)
            except BaseException:
                for roster in added:
                    roster.served.retiring = True
                    self._mask_all(Failure(Kind.DEPLOY_FAILED, "its bundle failed to start."), roster.served)
                self._drop_retired()
                raise
            self._configure(settings)
            log.info("reloaded the config")

    def _check_reloadable(self, settings: Settings) -> None:
        if self.clients.draining or not self._started:
            raise BrokerError("the broker is starting or shutting down, and cannot reload now.")
        for name in sorted(BrokerOptions.model_fields.keys() - _RELOADABLE):
            if getattr(settings.options, name) != getattr(self.settings.options, name):
                raise BrokerError(f"{name.replace('_', '-')} cannot change without a restart. Put it back, or restart.")
        for name, table in settings.bundles.items():
            if name in self.bundles and table.spec != self.bundles[name].table.spec:
                raise BrokerError(f'the source, sandbox or reward of "{name}" has changed. Serve it under a new name.')
        self._launchers.check(settings.bundles)

    async def _digests(self, settings: Settings) -> dict[str, str]:
        """Of the bundles that are new."""
        new = {name: table for name, table in settings.bundles.items() if name not in self.bundles}
        try:
            return {name: await asyncio.to_thread(table.spec.digest) for name, table in new.items()}
        except OSError as error:
            raise BrokerError(f"cannot read {error.filename}: {error.strerror}. Check its permissions.") from None

    def _add(self, name: str, settings: Settings, digest: str) -> Roster:
        self.bundles[name] = served = Served(name, settings.bundles[name], digest, self.pool)
        self.rosters[name] = Roster(served, self.conductor, settings.options.worker_timeout)
        return self.rosters[name]

    async def _launch(self, rosters: list[Roster]) -> None:
        """Returns when each bundle's first workers are ready."""
        if self.clients.draining:
            return
        for roster in rosters:
            self._tasks.create_task(await self._launchers.launch(roster))
        for roster in rosters:
            served = roster.served
            while not (self.clients.draining or self._launchers.has_started(roster)):
                if served.failed_starts:
                    raise BrokerError(f'bundle "{served.name}": {served.start_failure}')
                await asyncio.sleep(_TICK)

    def _configure(self, settings: Settings) -> None:
        self.settings, options = settings, settings.options
        shares = {name: Share(job.weight, job.cap or math.inf) for name, job in options.jobs.items()}
        self.pool.configure(options.total_capacity or math.inf, shares)
        for name, served in self.bundles.items():
            if name in settings.bundles:
                served.configure(settings.bundles[name])
            else:
                served.retiring = True

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            for roster in self.rosters.values():
                roster.tick(_TICK)  # counted, not timed, so that our own pause is not held against a worker
                note_limit(self.pool, roster.served, _TICK)
                if self.clients.draining or roster.served.retiring:
                    self.pool.cool(roster.served.slots)
            self.pool.tick(time.monotonic())
            self.conductor.apply()
            self._drop_retired()
            self.journal.nudge()

    def _drop_retired(self) -> None:
        for name, served in list(self.bundles.items()):
            if served.retiring and not served.slots.held and not served.slots.lanes:
                served.closing.set()
                del self.bundles[name]
                self.rosters.pop(name).dismiss_all()
                del self.pool.bundles[served.slots]

    def _mask_all(self, failure: Failure, served: Served | None = None) -> None:
        # The queued go first, or each slot that is freed would be given to one.
        for play in sorted(self.conductor.plays.values(), key=lambda play: play.episode.slot is not None):
            if served in (None, play.served):
                self.conductor.mask(play, failure)

    async def _wind_down(self) -> None:
        await _until(lambda: not self.conductor.plays or time.monotonic() >= self._deadline)
        self._mask_all(Failure(Kind.SHUTDOWN, "the broker shut down before the episode finished."))
        for roster in self.rosters.values():
            roster.give_up_absent()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TEARDOWN_TIMEOUT):
                await _until(lambda: not self.pool.held)
        for roster in self.rosters.values():
            roster.served.closing.set()
            roster.dismiss_all(only_ours=True)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(_TICK)
