"""Gives the life cycle its events and the time, and carries out its effects. It decides nothing."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, assert_never

from broker.core.core import Core
from broker.core.lifecycle.effects import (
    Accept,
    Announce,
    Copy,
    Effect,
    Exit,
    Read,
    Refuse,
    Save,
    StartLauncher,
    StopLauncher,
)
from broker.core.lifecycle.lifecycle import Lifecycle
from broker.core.lifecycle.plans import Plan, Recorded, starting_version
from broker.core.recovery import LastRun
from broker.core.workers import BundleWorkers
from broker.episodes import BrokerError
from broker.host.cpu import CpuWatch
from broker.journal.writer import LINGER, Journal
from broker.launchers.launched_workers import LaunchedWorkers
from broker.monitor.status import Monitor
from broker.service.changes import changes
from broker.service.launchers import Launchers
from broker.service.reading import read_aside
from broker.service.version_record import VersionRecord
from broker.settings.reading import Settings
from broker.sources.versions.version import Version
from broker.wire import broker_pb2 as pb

_TICK = LINGER / 2
CONFIG_TIMEOUT = 10.0
FILES_TIMEOUT = 3600.0

log = logging.getLogger(__name__)


class Broker:
    def __init__(
        self,
        settings: Settings,
        reread: Callable[[], Settings],
        journal: Journal,
        launchers: Launchers,
        record: VersionRecord,
    ) -> None:
        self.journal = journal
        self.core = Core(journal, settings.options.worker_timeout, epoch=time.time_ns())
        self._monitor = Monitor(self.core)
        self._settings = settings
        self._reread = reread
        self._launchers = launchers
        self._record = record
        self._launched: dict[BundleWorkers, LaunchedWorkers] = {}
        self._life = Lifecycle(self.core, settings, lambda workers: launchers.has_started(self._launched[workers]))
        self._tasks = asyncio.TaskGroup()
        self._errands: set[asyncio.Task[None]] = set()
        """Tasks that the broker's end does not wait for."""
        self._answers: dict[int, asyncio.Future[list[str] | str]] = {}
        """For each reload: what it changed, or why it was refused."""
        self._news: asyncio.Queue[Announce | Exit] = asyncio.Queue()

    def status(self) -> pb.StatusResponse:
        status = self._monitor.status(time.monotonic())
        status.at = time.time()
        return status

    def drain(self, timeout: float | None = None) -> None:
        self._tell(self._life.drain, timeout)

    def terminate(self) -> None:
        self._tell(self._life.terminate)

    def begin_reload(self) -> asyncio.Future[list[str] | str]:
        answer = asyncio.get_running_loop().create_future()
        self._answers[self._life.reload(time.monotonic())] = answer
        self._carry_out()
        return answer

    async def reload(self) -> list[str]:
        """Takes up the config and the bundles' files, and says what changed. After a `BrokerError`, nothing has."""
        answer = await asyncio.shield(self.begin_reload())
        if isinstance(answer, str):
            raise BrokerError(answer)
        return answer

    async def run(
        self,
        listening: Callable[[], Awaitable[None]],
        serving: Callable[[bool], Awaitable[None]],
        hang_up: Callable[[], Awaitable[None]],
    ) -> None:
        """`listening` starts the servers, `serving` hears when admission begins and ends, `hang_up` ends streams."""
        async with self._tasks:
            self._tasks.create_task(self.journal.run(lambda: self.core.committed(time.monotonic())))
            self._run_errand(self._open(listening))
            self._run_errand(self._keep_time())
            while isinstance(news := await self._news.get(), Announce):
                await serving(news.is_serving)
            for errand in self._errands:
                errand.cancel()
            await self.journal.flush()  # which the last verdicts wait for
            await hang_up()
            self.journal.close()
        if news.failure:
            raise BrokerError(news.failure)

    # Events

    def _tell(self, event: Callable[..., None], *arguments: object) -> None:
        event(*arguments, time.monotonic())
        self._carry_out()

    async def _open(self, listening: Callable[[], Awaitable[None]]) -> None:
        try:
            await self._restore()
            self._launched = {workers: LaunchedWorkers(self.core, workers) for workers in self.core.versions}
            await self._launchers.take_over(list(self._launched.values()))
            await listening()
        except BrokerError as error:
            self._tell(self._life.start_failed, str(error))
        else:
            self._tell(self._life.listening)

    async def _restore(self) -> None:
        # First, so that a journal which is refused leaves the whole state folder as it is.
        last_run = LastRun(self.journal.open_episodes(), self.journal.whole_since(), time.time())
        record = await read_aside(self._record.read, "the state folder", FILES_TIMEOUT)
        kept = {each.version: each.version for each in record}
        versions = {}
        for name, found in (await self._read_versions(self._settings)).items():
            version = starting_version(name, found, record)
            if version not in kept:
                kept[version] = await self._take_snapshot(version)
            versions[name] = kept[version]
        self._tell(self._life.restore, record, Plan(self._settings, versions), last_run)

    async def _keep_time(self) -> None:
        cpu = CpuWatch()
        this_host = frozenset([socket.gethostname()])
        while True:
            await asyncio.sleep(_TICK)
            self._monitor.busy_hosts = this_host if cpu.is_short(time.monotonic()) else frozenset()
            self._tell(self._life.tick, _TICK)
            self._monitor.tick(_TICK, time.monotonic())
            self.journal.nudge()

    # Effects

    def _carry_out(self) -> None:
        while self._life.effects:
            self._do(self._life.effects.popleft())

    def _do(self, effect: Effect) -> None:
        match effect:
            case Read():
                self._run_errand(self._read(effect.reload))
            case Copy():
                self._run_errand(self._copy(effect.version))
            case Save():
                self._tasks.create_task(self._save(effect.record))
            case StartLauncher():
                self._start_launcher(effect)
            case StopLauncher():
                self._launchers.stop(self._launched[effect.workers])
            case Accept():
                self._accept(effect)
            case Refuse():
                log.error("kept the old config: %s", effect.cause)
                self.core.reload_refused(time.monotonic())
                self._answer(effect.reloads, effect.cause)
            case Announce() | Exit():
                self._news.put_nowait(effect)
            case _:
                assert_never(effect)

    def _run_errand(self, errand: Coroutine[Any, Any, None]) -> None:
        task = self._tasks.create_task(errand)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)

    async def _read(self, reload: int) -> None:
        try:
            settings = await read_aside(self._reread, "the config", CONFIG_TIMEOUT)
            plan = Plan(settings, await self._read_versions(settings))
        except BrokerError as error:
            self._tell(self._life.unreadable, reload, str(error))
        else:
            self._tell(self._life.read, reload, plan)

    async def _read_versions(self, settings: Settings) -> dict[str, Version]:
        """As the sources now are."""
        self._launchers.check(settings.bundles)
        found = {}
        for name, table in settings.bundles.items():
            found[name] = await read_aside(partial(Version.read, table.spec), table.source, FILES_TIMEOUT)
        return found

    async def _copy(self, version: Version) -> None:
        try:
            copy = await self._take_snapshot(version)
        except BrokerError as error:
            self._tell(self._life.copy_failed, version, str(error))
        else:
            self._tell(self._life.copied, copy)

    async def _take_snapshot(self, version: Version) -> Version:
        return await read_aside(partial(self._record.take_snapshot, version), version.spec.source, FILES_TIMEOUT)

    async def _save(self, record: list[Recorded]) -> None:
        await asyncio.to_thread(self._record.save, record)
        self._tell(self._life.saved)

    def _start_launcher(self, effect: StartLauncher) -> None:
        workers = effect.workers
        launched = self._launched.setdefault(workers, LaunchedWorkers(self.core, workers))
        launchers = [self._tasks.create_task(each) for each in self._launchers.launch(launched, renews=effect.renews)]

        async def see_out() -> None:
            await asyncio.wait(launchers)
            del self._launched[workers]
            self._tell(self._life.launcher_ended, workers)

        self._tasks.create_task(see_out())

    def _accept(self, effect: Accept) -> None:
        changed = changes(effect.old.settings, effect.new.settings, effect.old.versions, effect.new.versions)
        summary = ". ".join(changed) or "nothing has changed"
        log.info("reloaded the config: %s", summary)
        self.core.reloaded(summary, time.monotonic())
        self._answer(effect.reloads, changed)

    def _answer(self, reloads: list[int], answer: list[str] | str) -> None:
        for reload in reloads:
            self._answers.pop(reload).set_result(answer)
