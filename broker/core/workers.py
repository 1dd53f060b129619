"""The workers of one version of a bundle: who may join, who gets work, and when one is given up.

A worker that falls silent gets no new episodes at once, and keeps those that it has until `worker-timeout`. One that
comes back later than that is told to close them all, since they may be playing elsewhere by then.
"""

import logging
import math
from dataclasses import dataclass, field

from broker.console.text import counted
from broker.core.bundles import Served
from broker.core.incidents import IncidentKind
from broker.core.interfaces import MISSED_WHEN_SILENT, Connection
from broker.core.loop import EffectLoop
from broker.core.reports import SlotReports
from broker.episodes import Failure, Health, Kind
from broker.pool.sizing import Gauge
from broker.pool.state import PooledWorker
from broker.wire import broker_pb2 as pb
from broker.wire import codec
from broker.wire.pages import Gathered
from broker.wire.stream import heartbeat_for

_DEPLOYS_PER_CORE = 2
_FAILED_STARTS_TO_MASK = 3

log = logging.getLogger(__name__)

WorkerConnection = Connection[pb.Command]


@dataclass(eq=False)
class Member:
    worker: PooledWorker
    grace: float
    """Seconds that it may yet stay without a stream."""
    connection: WorkerConnection | None = None
    pid: int = 0
    launched: bool = False
    """Just started by a launcher of ours, so that its failure to get ready is the bundle's."""
    was_ready: bool = False
    leaving: bool = False
    gathered: Gathered | None = None
    """The tasks that it has sent ahead of its `ready`."""
    follows: bool = False
    """It was started by hand, and follows its bundle's versions as `hand_started.py` says."""
    parent: int = 0
    """For a temporary worker, the process id of the one that started it."""
    asked: dict["BundleWorkers", float] = field(default_factory=dict)
    """The versions that it owes a temporary worker, with the seconds until it is asked again."""
    sandboxes: pb.SandboxUsage | None = None
    gauge: Gauge | None = None
    allowance: str = ""
    asked_load_at: float | None = None
    """None once it has answered."""


class BundleWorkers:
    def __init__(self, served: Served, loop: EffectLoop, timeout: float) -> None:
        self.served = served
        self.members: dict[str, Member] = {}
        self.failed_starts = 0
        """Workers in a row that ended before they were ready."""
        self.start_failure = ""
        self.server_is_down = False
        """That was the cause of the last failed start."""
        self.closed = False
        """The bundle needs no workers any more."""
        self.episode_memory = 0
        self.added = 0
        """Workers to launch beyond the table's, as `sizer.py` has found."""
        self._loop = loop
        self._pool = loop.pool
        self._timeout = timeout
        self._reports = SlotReports(served, loop)
        self._ours: set[str] = set()
        """Those that a launcher of this broker's looks after, until they exit: one that was given up may come back."""

    def health(self, worker_id: str) -> Health:
        member = self.members.get(worker_id)
        if member is None:
            return Health.GONE
        if member.leaving:
            return Health.DRAINING
        if member.worker.usable:
            return Health.READY
        return Health.SILENT if member.was_ready else Health.JOINING

    def silent_for(self, member: Member) -> float:
        """Seconds since it was last heard."""
        return (
            member.connection.missed * member.connection.heartbeat
            if member.connection
            else self._timeout - member.grace
        )

    def is_ours(self, worker_id: str) -> bool:
        return worker_id in self._ours

    def needed(self) -> int:
        """How many launched workers its open episodes need."""
        pooled = self.served.pooled
        staying = (each.worker for each in self.members.values() if not each.leaving)
        busy = sum(bool(worker.held) for worker in staying if worker.id in self._ours)
        return max(busy, math.ceil((pooled.held + len(pooled.waiting)) / pooled.limits.slots))

    # Coming

    def enrol(self, worker_id: str, grace: float | None = None) -> Member:
        """The worker is given up unless it has a stream within `grace`, by default `worker-timeout`."""
        if worker_id not in self.members:
            worker = self._pool.add_worker(self.served.pooled, worker_id)
            self.members[worker_id] = Member(worker, self._timeout if grace is None else grace)
        return self.members[worker_id]

    def expect(self, worker_id: str, grace: float) -> None:
        """A launcher has started this worker."""
        self._ours.add(worker_id)
        self.enrol(worker_id, grace).launched = True

    def adopt(self, worker_id: str) -> None:
        """The broker's last run launched this worker."""
        self._ours.add(worker_id)
        self.inherit(worker_id)

    def inherit(self, worker_id: str) -> PooledWorker:
        """It played for the last run, whose journal has no spares, no teardowns and not the latest deploys."""
        worker = self.enrol(worker_id).worker
        self._pool.set_counted(worker, False)
        return worker

    def join(self, connection: WorkerConnection, join: pb.Join) -> Member:
        member = self.enrol(join.worker)
        table = self.served.table
        version = self.served.version
        if earlier := member.connection:
            earlier.cut("the worker has dialled again")
            self.hang_up(member, earlier)
        member.connection = connection
        member.pid = join.pid
        member.follows = join.follows
        member.parent = join.stands_in_for
        member.launched |= bool(join.stands_in_for)
        self._pool.size_worker(member.worker, join.slots)
        self._pool.move_worker(member.worker, join.host)
        open_timeout = max(self._timeout, table.deploy_timeout)  # opening a source may block the worker's loop
        self._be_patient(connection, self._timeout if member.was_ready else open_timeout)
        fenced = [slot for slot in join.held if slot not in member.worker.held]
        if not fenced:  # else it has closed them when it is ready
            self._pool.set_counted(member.worker, True)
        welcome = pb.Welcome(
            bundle=self.served.name,
            source=version.spec.source,
            sandbox=version.spec.sandbox,
            sandbox_options=version.spec.sandbox_options,
            reward=version.spec.reward,
            episode_api=version.spec.episode_api,
            version=version.name,
            digest=version.digest,
            snapshot=version.spec.snapshot,
            sandbox_wait=table.spec.sandbox_wait,
            heartbeat=connection.heartbeat,
            fenced=fenced,
            wants_catalog=self.served.index is None,
            open_timeout=open_timeout,
            takes_pages=True,
        )
        self._loop.outbox.send_last(connection, pb.Command(welcome=welcome))  # fencing is a teardown like any other
        return member

    def receive(self, member: Member, connection: WorkerConnection, report: pb.Report) -> None:
        if member.connection is not connection:
            return
        kind = report.WhichOneof("kind") or ""
        if slot := member.worker.held.get(report.slot):
            self._reports.receive(slot, report, kind)
        elif kind == "page":
            member.gathered = self.served.gather(report.page)
        elif kind == "ready":
            self._ready(member, connection, report.ready)
        elif kind == "sandboxes":
            member.sandboxes = report.sandboxes
        elif kind == "leave":
            self.retire(member.worker.id)
        elif kind == "broken":
            spec = self.served.version.spec
            cause = report.broken.replace(spec.snapshot, spec.source) if spec.snapshot else report.broken
            self._lose(member, cause, server_is_down=report.server_down)

    def _ready(self, member: Member, connection: WorkerConnection, ready: pb.Ready) -> None:
        worker = member.worker
        index = self.served.accept_copy(ready, member.gathered)
        member.gathered = None
        if index is None:
            copy = f'the copy of bundle "{self.served.name}" on worker {worker.id} ({worker.host})'
            fix = "Copy the bundle again, or reload the broker if it has changed."
            self._lose(member, f"{copy} differs from the broker's, so it would score differently. {fix}")
            return
        self.failed_starts = 0
        self.start_failure = ""
        member.was_ready = True
        self._be_patient(connection, self._timeout)
        self._pool.cap_deploys(worker, _DEPLOYS_PER_CORE * max(1, ready.cores) if index.catalog.heavy else math.inf)
        self._pool.set_usable(worker, not member.leaving)
        self._pool.set_counted(worker, True)
        self._loop.connect_worker(worker, connection)
        self._pool.settle(self._loop.now)

    def _be_patient(self, connection: WorkerConnection, seconds: float) -> None:
        heartbeat = heartbeat_for(self._timeout)
        connection.set_heartbeat(heartbeat, math.ceil(seconds / heartbeat))

    # Going

    def hang_up(self, member: Member, connection: WorkerConnection) -> None:
        if member.connection is connection:
            member.connection = None
            member.grace = self._timeout - connection.missed * connection.heartbeat
            self._pool.set_usable(member.worker, False)
            self._loop.disconnect_worker(member.worker)

    def retire(self, worker_id: str) -> None:
        """Gives the worker no more episodes, and dismisses it when it has none."""
        if member := self.members.get(worker_id):
            member.leaving = True
            self._pool.set_usable(member.worker, False)
            for slot in list(member.worker.held.values()):
                if slot.episode is None:
                    self._pool.discard(slot, self._loop.now)

    def exited(self, worker_id: str, cause: str) -> None:
        self._ours.discard(worker_id)
        if member := self.members.get(worker_id):
            self._lose(member, f"it {cause}.")

    def tick(self, elapsed: float) -> None:
        """Time is counted and not read, so that our own pause is not held against a worker."""
        for member in list(self.members.values()):
            if member.leaving and not member.worker.held and member.worker not in self._pool.uncounted:
                self._remove(member)
            elif member.connection is None:
                member.grace -= elapsed
                if member.grace <= 0:
                    self._lose(member, f"it was silent for worker-timeout ({self._timeout:g} s).")
            elif self._loop.is_connected(member.worker):
                is_silent = member.connection.missed >= MISSED_WHEN_SILENT
                if is_silent and member.worker.usable:
                    self._note(IncidentKind.WORKER_SILENT, member)
                self._pool.set_usable(member.worker, not is_silent and not member.leaving)

    def mask_if_no_worker_starts(self) -> None:
        has_worker = any(member.was_ready for member in self.members.values())
        if self.failed_starts >= _FAILED_STARTS_TO_MASK and not has_worker:
            failure = Failure(Kind.DEPLOY_FAILED, f"no worker can start: {self.start_failure}")
            self._pool.mask_waiting(self.served.pooled, failure)

    def give_up_absent(self) -> None:
        """At shutdown, so that nothing waits for a worker that may never answer."""
        for member in list(self.members.values()):
            if not self._loop.is_connected(member.worker):
                self._remove(member)

    def close(self, *, only_ours: bool = False) -> None:
        """Dismisses the workers. With `only_ours`, hand-started ones are left to wait for the next broker."""
        self.closed = True
        for member in list(self.members.values()):
            if member.worker.id in self._ours or not only_ours:
                self._remove(member)

    def leave(self, *, keeps_idle: bool) -> None:
        """As `close(only_ours=True)`, but a worker that holds a slot stays for the next broker too."""
        self.closed = True
        for member in list(self.members.values()):
            if member.worker.id in self._ours and not (member.worker.held or keeps_idle):
                self._remove(member)

    def close_for_successor(self) -> None:
        """Another version has taken its place, to which hand-started workers turn."""
        for member in self.members.values():
            if member.connection and member.follows and not member.leaving:
                member.connection.send(pb.Command(start_again=codec.SIGNAL))
        self.close()

    def _lose(self, member: Member, cause: str, *, server_is_down: bool = False) -> None:
        was_starting = member.launched and not member.was_ready and not member.leaving
        if was_starting:
            self.failed_starts += 1
            self.server_is_down = server_is_down
            self.start_failure = cause.replace("it ", "its worker ", 1) if cause.startswith("it ") else cause
        start_up_reports_it = was_starting and self.served.index is None
        if not (start_up_reports_it or self.closed):
            log.warning("lost a worker: %s", cause, extra={"worker": member.worker.id, "bundle": self.served.name})
        if not (was_starting or self.closed):
            self._note(IncidentKind.WORKER_LOST, member, cause)
        self._remove(member, cause)

    def _note(self, kind: IncidentKind, member: Member, cause: str = "") -> None:
        worker = member.worker
        episodes = sum(slot.episode is not None for slot in worker.held.values())
        host = f" on {worker.host}" if worker.host else ""
        which = f"{worker.id}{host}, with {counted(episodes, 'episode')}"
        detail = f"{which}: {cause}" if cause else which
        self._loop.incidents.note(kind, self._loop.now, bundle=self.served.name, detail=detail)

    def _remove(self, member: Member, cause: str = "") -> None:
        worker = member.worker
        del self.members[worker.id]
        if connection := member.connection:
            connection.send(pb.Command(dismiss=cause))
            connection.finish()
            self.hang_up(member, connection)
        self._pool.lose_worker(worker, Failure(Kind.LOST, f"worker {worker.id} was lost: {cause}"))
