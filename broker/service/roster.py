"""One bundle's workers: who may join, who gets work, and when one is given up.

A worker that falls silent gets no new episodes at once, and keeps those that it has until `worker-timeout`. One that
comes back later than that is told to close them all, since they may be playing elsewhere by then.
"""

import asyncio
import logging
import math
import time
from dataclasses import dataclass

from broker.episodes import Failure, Kind, TaskIndex
from broker.pool.state import Worker
from broker.service.bundles import Served
from broker.service.conductor import Conductor
from broker.settings import BundleTable
from broker.wire import broker_pb2 as pb
from broker.wire import codec
from broker.wire.stream import Stream, heartbeat_for
from broker.workers.launcher import Health

_DEPLOYS_PER_CORE = 2
_MISSED_WHEN_SILENT = 3
_FAILED_STARTS_TO_MASK = 3

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Member:
    worker: Worker
    grace: float
    """Seconds that it may yet stay without a stream."""
    stream: Stream[pb.Command] | None = None
    pid: int = 0
    ours: bool = False
    """A launcher of this broker's looks after it."""
    launched: bool = False
    """Just started by a launcher of ours, so that its failure to get ready is the bundle's."""
    was_ready: bool = False
    leaving: bool = False


class Roster:
    def __init__(self, served: Served, conductor: Conductor, timeout: float) -> None:
        self.served = served
        self.members: dict[str, Member] = {}
        self._conductor = conductor
        self._timeout = timeout

    # What launchers use

    @property
    def name(self) -> str:
        return self.served.name

    @property
    def table(self) -> BundleTable:
        return self.served.table

    @property
    def demand(self) -> int:
        return self._conductor.pool.demand(self.served.slots)

    @property
    def failed_starts(self) -> int:
        return self.served.failed_starts

    @property
    def closing(self) -> asyncio.Event:
        return self.served.closing

    def expect(self, worker_id: str, timeout: float = math.inf) -> None:
        member = self.enrol(worker_id, timeout)
        member.ours = member.launched = True

    def health(self, worker_id: str) -> Health:
        if (member := self.members.get(worker_id)) is None:
            return Health.GONE
        if member.leaving:
            return Health.DRAINING
        if member.worker.usable:
            return Health.READY
        return Health.SILENT if member.was_ready else Health.JOINING

    def held(self, worker_id: str) -> int:
        return len(member.worker.held) if (member := self.members.get(worker_id)) else 0

    def retire(self, worker_id: str) -> None:
        if member := self.members.get(worker_id):
            member.leaving, member.worker.usable = True, False
            for slot in list(member.worker.held.values()):
                if slot.episode is None:
                    self._conductor.pool.discard(slot, time.monotonic())
            self._conductor.apply()

    def exited(self, worker_id: str, cause: str) -> None:
        if member := self.members.get(worker_id):
            self._lose(member, f"it {cause}.")

    # Streams

    def enrol(self, worker_id: str, grace: float) -> Member:
        if worker_id not in self.members:
            self.members[worker_id] = Member(self._conductor.pool.add_worker(self.served.slots, worker_id), grace)
        return self.members[worker_id]

    def join(self, stream: Stream[pb.Command], join: pb.Join) -> Member:
        member, table = self.enrol(join.worker, self._timeout), self.table
        if earlier := member.stream:
            earlier.cut("the worker has dialled again")
            self.hang_up(member, earlier)
        member.stream, member.pid, member.worker.slots = stream, join.pid, join.slots
        self._conductor.pool.move_worker(member.worker, join.host)
        # Opening a source may block the worker's loop for long.
        self._be_patient(stream, self._timeout if member.was_ready else max(self._timeout, table.deploy_timeout))
        welcome = pb.Welcome(
            bundle=self.name,
            source=table.source,
            sandbox=table.sandbox,
            reward=table.reward,
            heartbeat=stream.heartbeat,
            fenced=[slot for slot in join.held if slot not in member.worker.held],
            wants_catalog=self.served.index is None,
            open_timeout=max(self._timeout, table.deploy_timeout),
        )
        stream.send(pb.Command(welcome=welcome))
        return member

    def receive(self, member: Member, stream: Stream[pb.Command], report: pb.Report) -> None:
        if member.stream is not stream:
            return
        kind = report.WhichOneof("kind") or ""
        if slot := member.worker.held.get(report.slot):
            self._conductor.report(slot, report, kind)
        elif kind == "ready":
            self._ready(member, stream, report.ready)
        elif kind == "leave":
            self.retire(member.worker.id)
        elif kind == "broken":
            self._lose(member, report.broken)

    def hang_up(self, member: Member, stream: Stream[pb.Command]) -> None:
        if member.stream is stream:
            member.stream, member.worker.usable = None, False
            member.grace = self._timeout - stream.missed * stream.heartbeat
            self._conductor.workers.pop(member.worker, None)

    def tick(self, elapsed: float) -> None:
        for member in list(self.members.values()):
            if member.leaving and not member.worker.held:
                self._remove(member, "")
            elif member.stream is None:
                member.grace -= elapsed
                if member.grace <= 0:
                    self._lose(member, f"it was silent for worker-timeout ({self._timeout:g} s).")
            elif member.worker in self._conductor.workers:
                member.worker.usable = member.stream.missed < _MISSED_WHEN_SILENT and not member.leaving
        served = self.served
        if served.failed_starts >= _FAILED_STARTS_TO_MASK and not any(m.was_ready for m in self.members.values()):
            failure = Failure(Kind.DEPLOY_FAILED, f"no worker can start: {served.start_failure}")
            for episode in list(served.slots.waiting.since):
                self._conductor.mask(self._conductor.plays[episode.id], failure)

    def give_up_absent(self) -> None:
        """At shutdown, so that nothing waits for a worker that may never answer."""
        for member in list(self.members.values()):
            if member.worker not in self._conductor.workers:
                self._remove(member, "")

    def dismiss_all(self, *, only_ours: bool = False) -> None:
        for member in list(self.members.values()):
            if member.ours or not only_ours:
                self._remove(member, "")

    def _be_patient(self, stream: Stream[pb.Command], seconds: float) -> None:
        heartbeat = heartbeat_for(self._timeout)
        stream.set_heartbeat(heartbeat, math.ceil(seconds / heartbeat))

    def _ready(self, member: Member, stream: Stream[pb.Command], ready: pb.Ready) -> None:
        served, worker = self.served, member.worker
        same_files = served.digest in ("", ready.digest)
        if served.index is None and same_files:
            served.index, served.catalog_digest = TaskIndex(codec.decode_catalog(ready.catalog)), ready.catalog_digest
            served.digest = ready.digest
        if served.index is None or not same_files or ready.catalog_digest != served.catalog_digest:
            return self._lose(
                member,
                f'the copy of bundle "{self.name}" on worker {worker.id} ({worker.host}) differs from the broker\'s, '
                "so it would score differently. Copy the bundle again, or restart the broker if it has changed.",
            )
        served.failed_starts, served.start_failure = 0, ""
        worker.max_deploys = _DEPLOYS_PER_CORE * max(1, ready.cores) if served.index.catalog.heavy else math.inf
        member.was_ready, worker.usable = True, not member.leaving
        self._be_patient(stream, self._timeout)
        self._conductor.workers[worker] = stream
        self._conductor.resume(worker)
        self._conductor.pool.settle(time.monotonic())
        self._conductor.apply()

    def _lose(self, member: Member, cause: str) -> None:
        worker, served = member.worker, self.served
        starting = member.launched and not member.was_ready and not member.leaving
        if starting:
            served.failed_starts += 1
            served.start_failure = cause.replace("it ", "its worker ", 1) if cause.startswith("it ") else cause
        if not (starting and served.index is None) and not served.closing.is_set():  # else start-up reports it
            log.warning("lost a worker: %s", cause, extra={"worker": worker.id, "bundle": self.name})
        self._remove(member, cause)

    def _remove(self, member: Member, cause: str) -> None:
        conductor, worker = self._conductor, member.worker
        del self.members[worker.id]
        if stream := member.stream:
            stream.send(pb.Command(dismiss=cause))
            stream.finish()
            self.hang_up(member, stream)
        failure = Failure(Kind.LOST, f"worker {worker.id} was lost: {cause}")
        for slot in list(worker.held.values()):
            if slot.episode:
                conductor.lose(conductor.plays[slot.episode.id], failure)
        conductor.pool.remove_worker(worker, time.monotonic())
        conductor.apply()
