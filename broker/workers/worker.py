"""A worker: it dials the broker, opens the source that it is told to, and plays the slots that it is given.

Every stream opens the same way:

1. The worker sends `join`, with the slots that it still holds.
2. The broker sends `welcome`, with the source and the fenced slots: those that it has given up in the meantime.
3. The worker opens the source, unless it is open, tears the fenced slots down, and sends `ready`.

Only then does it report on slots. An earlier report is dropped, since the broker repeats what has had no answer.

Its episodes outlive a broken stream and a restarted broker. It gives them up only when told to, when stopped, or when
the broker has been away for `timeout`, and then tears every one down.

A worker that is worn out leaves: it takes no new episodes, and ends when its own have. Whoever started it replaces it.

It serves the version of its first welcome, and names that in every later join.
"""

import asyncio
import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tenacity

from broker.console.options import split_address
from broker.console.process import prepare_to_serve
from broker.episodes import TEARDOWN_TIMEOUT, BrokerError, Kind, TaskIndex
from broker.sandbox.cache import opening_deadline
from broker.sources import Source
from broker.sources.protocol import Aggregating, Sandboxed, ServerDown
from broker.sources.python.forked_children import end_if_fork
from broker.sources.spec import SourceSpec
from broker.wire import broker_pb2 as pb
from broker.wire import codec
from broker.wire.broker_pb2_grpc import BrokerServiceStub
from broker.wire.channel import RECONNECT_WAIT, BrokerAbsent, Credentials, dial, explain
from broker.wire.stream import Stream, heartbeat_for
from broker.workers import version_files
from broker.workers.in_place import InPlace
from broker.workers.meter import Meter
from broker.workers.offer import Offer
from broker.workers.player import Player, logging_failure
from broker.workers.process.signals import interrupt_after
from broker.workers.validation.results import validate_catalog

WORN_TEARDOWN_TIMEOUT = 3.0
"""Seconds for the last teardowns of a worker that is worn out, which may well wait for what is stuck."""
_USAGE_INTERVAL = 1.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assignment:
    """All that a worker is started with."""

    id: str
    broker: str
    timeout: float
    credentials: Credentials = field(default_factory=Credentials)
    bundle: str = ""
    source: str = ""
    """This host's copy of the source, if it is not where the broker's is."""
    slots: int = 0
    host: str = field(default_factory=socket.gethostname)
    max_memory_growth: int | None = None
    """In MiB."""
    version: str = ""
    """Empty for the bundle's current one."""
    shares_state: bool = False
    """It can read the broker's state folder."""
    parent: int = 0
    """For a temporary worker, the process id of the one that started it."""
    start_temporary: Callable[[str, str], None] | None = None
    """Given the bundle and a version. Only a worker that has it follows its bundle's versions."""

    @property
    def broker_host(self) -> str:
        return "localhost" if self.broker.startswith("unix:") else split_address(self.broker)[0]


@dataclass(frozen=True)
class _Opened:
    source: Source
    index: TaskIndex
    offer: Offer
    in_place: InPlace | None


class Worker:
    def __init__(self, assignment: Assignment, scratch: Path) -> None:
        self.opened = asyncio.Event()
        self.is_worn_out = False
        self.is_outdated = False
        """Its version is over."""
        self.bundle = assignment.bundle
        self._version = assignment.version
        self._assignment = assignment
        self._scratch = scratch
        self._players: dict[int, Player] = {}
        self._meter = Meter(assignment.id, self._players.values())
        self._playing: dict[int, asyncio.Task[None]] = {}
        self._errands: set[asyncio.Task[None]] = set()
        """What it does for no episode."""
        self._spec: SourceSpec | None = None
        self._opened: _Opened | None = None
        self._opening = asyncio.Lock()
        self._source: Source | None = None
        """Set once it must be closed, even if its catalog is refused."""
        self._stream: Stream[pb.Report] | None = None
        self._ready_on: Stream[pb.Report] | None = None
        """The current stream, once `ready` has been sent on it."""
        self._heard_at = time.monotonic()
        self._welcomed = False
        self._leaving = False
        self._ended: asyncio.Future[BrokerError | None] = asyncio.get_running_loop().create_future()

    @property
    def episodes(self) -> int:
        return len(self._players)

    @property
    def follows_host(self) -> bool:
        return self._meter.is_heeded

    def wear_out(self, cause: str) -> None:
        if not self._leaving:
            message = "this worker is worn out, and is replaced once its episodes have ended: %s"
            log.warning(message, cause, extra={"worker": self._assignment.id})
            self.is_worn_out = True
            self.leave()

    def leave(self) -> None:
        """Takes no more episodes, and ends when those in play have."""
        self._leaving = True
        self._report(pb.Report(leave=codec.SIGNAL))
        if not self._players and not self._ready_on:
            self.stop()

    def stop(self, error: BrokerError | None = None) -> None:
        if not self._ended.done():
            self._ended.set_result(error)

    async def run(self) -> None:
        """Returns after a drain or `stop`. Raises `BrokerError` if it cannot serve."""
        link = asyncio.create_task(self._stay_connected())
        watch = asyncio.create_task(self._watch_teardowns())
        try:
            either: list[asyncio.Future[Any]] = [self._ended, link]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if link.done():
                link.result()
            if error := self._ended.result():
                raise error
        finally:
            await self._wind_up(link, watch)

    async def _wind_up(self, link: asyncio.Task[None], watch: asyncio.Task[None]) -> None:
        self.stop()
        self._ready_on = None
        for task in (watch, *self._errands):
            task.cancel()
        await asyncio.wait([watch, *self._errands])
        patience = WORN_TEARDOWN_TIMEOUT if self.is_worn_out else TEARDOWN_TIMEOUT
        await self._close_slots(list(self._players), patience)
        if self._stream:  # the broker ends the stream when it has read this
            cause = str(self._ended.result() or "it was stopped.")
            server_down = isinstance(self._ended.result(), ServerDown)
            self._stream.send(pb.Report(broken=codec.valid(cause), server_down=server_down))
            await asyncio.wait([link], timeout=self._stream.heartbeat)
        link.cancel()
        await asyncio.wait([link])
        if self._source is not None:
            await asyncio.wait([asyncio.create_task(_close(self._source, patience))], timeout=patience)

    async def _stay_connected(self) -> None:
        while not self._ended.done():
            retry = tenacity.retry_if_result(lambda welcomed: not welcomed and not self._ended.done())
            await tenacity.AsyncRetrying(wait=RECONNECT_WAIT, retry=retry)(self._connect)

    async def _connect(self) -> bool:
        """Runs one stream to its end. Returns whether the broker welcomed us on it."""
        me = self._assignment
        async with dial(me.broker, me.credentials) as channel:
            call = BrokerServiceStub(channel).Work(metadata=me.credentials.metadata)  # type: ignore[no-untyped-call]
            stream = Stream[pb.Report](call, pb.WorkRequest, heartbeat_for(me.timeout))
            self._stream = stream
            self._welcomed = False
            join = pb.Join(worker=me.id, bundle=self.bundle, host=me.host, pid=os.getpid(), slots=me.slots)
            join.version = self._version
            join.follows = me.start_temporary is not None
            join.stands_in_for = me.parent
            join.held.extend(self._players)
            stream.send(pb.Report(join=join))
            try:
                cause = explain(me.broker, await stream.run(self._receive))
                if self._welcomed:
                    self._heard_at = time.monotonic()
                elif not isinstance(cause, BrokerAbsent) or time.monotonic() - self._heard_at > me.timeout:
                    self.stop(cause)
                return self._welcomed
            finally:
                self._stream = None
                self._ready_on = None

    def _report(self, report: pb.Report, size: int = 0) -> None:
        """Dropped between streams: the broker asks again."""
        if self._ready_on:
            self._ready_on.send(report, size)

    def _receive(self, command: pb.Command) -> None:
        if self._ended.done():
            return
        kind = command.WhichOneof("kind") or ""
        slot = command.slot
        if player := self._players.get(slot):
            if kind == "close":
                player.close(time.monotonic())
            else:
                player.take(command, kind)
        elif kind == "start" and (opened := self._opened):
            player = Player(slot, opened.source, opened.index, opened.in_place, self._report)
            self._players[slot] = player
            self._playing[slot] = asyncio.create_task(player.run(command.start))
            self._playing[slot].add_done_callback(lambda _: self._release(slot))
        elif kind == "close":
            self._report(pb.Report(slot=slot, closed=codec.SIGNAL))
        elif kind == "welcome" and self._stream:
            self._welcomed = True
            self.bundle = command.welcome.bundle
            self._version = command.welcome.version
            self._stream.set_heartbeat(command.welcome.heartbeat)
            self._run_errand(self._get_ready(command.welcome, self._stream))
        elif kind == "aggregate" and isinstance(self._source, Aggregating):
            self._run_errand(self._aggregate(self._source, command))
        elif kind == "measure" and self._stream:
            self._run_errand(self._meter.look())
            self._stream.send(pb.Report(load=self._meter.load()))
        elif kind == "stand_in" and self._assignment.start_temporary:
            with logging_failure("starting a temporary worker"):
                self._assignment.start_temporary(self.bundle, command.stand_in)
        elif kind == "start_again":
            self.is_outdated = True
            self.stop()
        elif kind == "dismiss":
            self.stop(BrokerError(command.dismiss) if command.dismiss else None)
        else:
            failure = pb.Failure(kind=Kind.LOST, reason="its worker no longer has it.")
            self._report(pb.Report(slot=slot, failure=failure))

    def _run_errand(self, errand: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(errand)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)

    async def _aggregate(self, source: Aggregating, command: pb.Command) -> None:
        output = await source.aggregate_metrics(command.aggregate)
        report = pb.Report(slot=command.slot, output=codec.encode_output(output))
        self._report(report, report.ByteSize())

    def _release(self, slot: int) -> None:
        self._meter.scored += self._players.pop(slot).is_scored
        del self._playing[slot]
        self._report(pb.Report(slot=slot, closed=codec.SIGNAL))

    async def _close_slots(self, slots: list[int], patience: float) -> None:
        tasks = [self._playing[slot] for slot in slots if slot in self._players]
        for slot in slots:
            if player := self._players.get(slot):
                player.close(time.monotonic())
        if tasks:
            await asyncio.wait(tasks, timeout=patience)

    async def _watch_teardowns(self) -> None:
        """A teardown that hangs has leaked something that only the end of this process can release."""
        while True:
            await asyncio.sleep(TEARDOWN_TIMEOUT / 10)
            for slot, player in self._players.items():
                if player.closing_since is not None and time.monotonic() - player.closing_since > TEARDOWN_TIMEOUT:
                    self.wear_out("a teardown hangs")
                    self._report(pb.Report(slot=slot, closed=codec.SIGNAL))

    async def _get_ready(self, welcome: pb.Welcome, stream: Stream[pb.Report]) -> None:
        spec = SourceSpec(welcome.source, welcome.sandbox, welcome.reward, welcome.episode_api, welcome.sandbox_wait)
        spec = replace(spec, sandbox_options=welcome.sandbox_options)
        patience = asyncio.timeout(None)
        try:
            if self._spec not in (None, spec):
                raise BrokerError(f'the source of bundle "{welcome.bundle}" has changed. Start the worker again.')
            self._spec = spec
            async with self._opening, patience:
                patience.reschedule(asyncio.get_running_loop().time() + welcome.open_timeout)
                opening_deadline.set(patience)
                self._opened = self._opened or await self._open(spec, welcome)
        except BaseException as error:
            end_if_fork(error)
            if self._ended.done():
                return
            log.debug("the source failed to open", exc_info=True)
            if patience.expired():
                slow = f"opening {spec.source} took over {welcome.open_timeout:g} s. Raise --deploy-timeout."
                self.stop(BrokerError(slow))
            else:
                self.stop(error if isinstance(error, BrokerError) else spec.load_error(error))
            return
        self.opened.set()
        await self._close_slots(list(welcome.fenced), TEARDOWN_TIMEOUT)
        if not (self._assignment.slots or self._opened.index.catalog.elsewhere):
            await self._meter.look()
            stream.send(pb.Report(load=self._meter.load()))
        if stream is self._stream:
            report = await self._opened.offer.ready_report(welcome, stream)
        if stream is self._stream:
            self._ready_on = stream
            if self._leaving:
                self.leave()
            self._report(report, report.ByteSize())
            if isinstance(self._source, Sandboxed):
                await self._report_sandboxes(self._source, stream)

    async def _report_sandboxes(self, source: Sandboxed, stream: Stream[pb.Report]) -> None:
        reported: Mapping[str, int] = {}
        while stream is self._stream:
            if (usage := source.sandbox_usage()) != reported:
                self._report(pb.Report(sandboxes=pb.SandboxUsage(**usage)))
                reported = usage
            await asyncio.sleep(_USAGE_INTERVAL)

    async def _open(self, spec: SourceSpec, welcome: pb.Welcome) -> _Opened:
        me = self._assignment
        spec = spec.at(me.source) if me.source else spec
        place = self._scratch.absolute() / f"snapshot-{me.id}"
        found = version_files.find_here(spec, welcome, place, shares_state=me.shares_state)
        spec = found or await version_files.fetch(spec, welcome, place, me.broker, me.credentials)
        in_place = None if spec.snapshot else InPlace.of(spec, self.wear_out)
        digest = version_files.digest_to_report(in_place.spec if in_place else spec, welcome)
        sys.path[:] = map(os.path.abspath, sys.path)  # the source may change the working directory, and import later
        source = spec.load(self._scratch, me.broker_host)
        catalog = await source.open()
        self._source = source
        catalog = validate_catalog(catalog)
        offer = Offer(spec.source, digest, catalog)
        prepare_to_serve()
        return _Opened(source, TaskIndex(catalog), offer, in_place)


async def _close(source: Source, patience: float) -> None:
    """`patience` also bounds a close that blocks the loop, as one does that joins a stuck thread."""
    with logging_failure("the source's close"), interrupt_after(patience):
        await source.close()
