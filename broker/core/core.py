"""Everything that can happen to the broker. Each method that takes the time is one event of the loop in `loop.py`.

`broker.service` calls these for gRPC, the clock and the launchers. The simulation in the tests calls the same ones.
"""

import math
from collections.abc import Iterable

from broker.core import stand_ins
from broker.core.absence import Absences
from broker.core.aggregates import Aggregates
from broker.core.bundles import Bundles, Served
from broker.core.client_stream import ClientStream
from broker.core.clients import Clients
from broker.core.evidence import note_holdup
from broker.core.loop import EffectLoop
from broker.core.ports import JournalPort
from broker.core.recovery import LastRun, recover
from broker.core.results import Results
from broker.core.stalls import lend_stalled_slots
from broker.core.status import status_of
from broker.core.workers import BundleWorkers, Member, WorkerPort, outdated
from broker.episodes import MAX_NAME_LENGTH, BrokerError, Failure, Kind, TaskIndex
from broker.monitor.trouble import IncidentKind
from broker.play.play import Play
from broker.pool.pool import MAX_WAITING, Pool
from broker.pool.queue import Share
from broker.settings import JOB_TIMEOUT, BundleTable, Settings
from broker.sources.version import Version
from broker.wire import broker_pb2 as pb
from broker.wire import codec


class Core:
    def __init__(self, journal: JournalPort, worker_timeout: float, epoch: int) -> None:
        """Slots are numbered from `epoch`, which must be above every number that an earlier run has used."""
        self.pool = Pool(epoch)
        self.bundles = Bundles()
        self.workers: dict[str, BundleWorkers] = {}
        """Of each bundle's current version."""
        self.versions: list[BundleWorkers] = []
        """Of every version: current, on trial, or finishing its episodes."""
        self.job_timeout = JOB_TIMEOUT
        self.busy_hosts: frozenset[str] = frozenset()
        """Those that are known to be short of CPU."""
        self._journal = journal
        self._worker_timeout = worker_timeout
        self._loop = EffectLoop(self.pool, journal)
        self._absences = Absences(self._loop)
        self._aggregates = Aggregates(self._loop, self.workers)
        self._clients = Clients(self._loop, self.bundles, self._absences, self._aggregates)
        self._joined: dict[WorkerPort, tuple[BundleWorkers, Member]] = {}

    @property
    def draining(self) -> bool:
        return self._clients.draining

    @property
    def open_episodes(self) -> int:
        return len(self._loop.episodes)

    def status(self, now: float) -> pb.StatusResponse:
        bundles = [(current, self.versions_of(name)) for name, current in self.workers.items()]
        journal_error = self._journal.error
        return status_of(self._loop, bundles, self.busy_hosts, now, draining=self.draining, journal_error=journal_error)

    def tasks_of(self, bundle: str) -> tuple[Served, TaskIndex]:
        served = self.bundles.named(bundle)
        if served.index is None:
            raise BrokerError(
                f'bundle "{served.name}" has no worker yet, so its tasks are not known. Start one, or wait.'
            )
        return served, served.index

    def versions_of(self, bundle: str) -> list[BundleWorkers]:
        return [each for each in self.versions if each.served.name == bundle]

    def version_named(self, bundle: str, version: str) -> BundleWorkers | None:
        return next((each for each in self.versions_of(bundle) if each.served.version_name == version), None)

    # Settings

    def add_version(self, name: str, table: BundleTable, version: Version) -> BundleWorkers:
        """It is on trial until `promote` or `reject`. Only a bundle's first version takes episodes meanwhile."""
        workers = self.version_named(name, version.name)
        if workers is None:
            results = self.bundles[name].results if name in self.bundles else Results()
            workers = BundleWorkers(Served(name, table, version, results, self.pool), self._loop, self._worker_timeout)
            self.versions.append(workers)
        workers.served.on_trial = True
        self.bundles.setdefault(name, workers.served)
        self.workers.setdefault(name, workers)
        return workers

    def promote(self, workers: BundleWorkers) -> None:
        """New episodes get this version. The one before it goes when its own have ended."""
        workers.served.on_trial = False
        self.bundles[workers.served.name] = workers.served
        self.workers[workers.served.name] = workers

    def configure(self, settings: Settings) -> None:
        """A bundle that the settings lack retires. New limits take hold at the next tick."""
        options = settings.options
        shares = {name: Share(job.weight, job.cap or math.inf) for name, job in options.jobs.items()}
        self.pool.configure(options.total_capacity or math.inf, shares)
        self.job_timeout = options.job_timeout
        for served in (workers.served for workers in self.versions):
            if served.name in settings.bundles:
                own = options.bundles.get(served.name)
                served.configure(settings.bundles[served.name], own.model_fields_set if own else ())
            else:
                served.retire()

    def reloaded(self, changes: str, now: float) -> None:
        self._loop.incidents.note(IncidentKind.RELOADED, now, detail=changes)

    def reload_refused(self, now: float) -> None:
        """Without the cause, which may quote a password in the config, since clients can read the status."""
        self._loop.incidents.note(IncidentKind.RELOAD_REFUSED, now)

    def reject(self, versions: Iterable[BundleWorkers], now: float) -> None:
        """They were on trial, and could not start."""
        with self._loop.event(now):
            for served in (workers.served for workers in versions):
                served.on_trial = False
                if self.bundles[served.name] is served and not served.retiring:
                    served.retire()
                    self.pool.mask_all(served.pooled, Failure(Kind.DEPLOY_FAILED, "its bundle failed to start."))
        self._drop_retired(now)

    def recover(self, last_run: LastRun, now: float) -> None:
        with self._loop.event(now):
            recover(self._loop, self.versions, last_run)
        self._absences.note_restart()

    # Clients

    def client_sent(self, stream: ClientStream, frame: pb.Request, now: float) -> None:
        with self._loop.event(now):
            self._clients.receive(stream, frame)

    def client_left(self, stream: ClientStream, now: float) -> None:
        with self._loop.event(now):
            self._clients.hang_up(stream)

    def warm(self, request: pb.WarmRequest, now: float) -> int:
        """Returns how many episodes will be deployed."""
        served, index = self.tasks_of(request.bundle)
        if index.catalog.whole_rows:
            raise BrokerError(f'bundle "{served.name}" has no tasks of its own to warm: each row is its own task.')
        if self.draining or served.retiring:
            raise BrokerError(f'bundle "{served.name}" is shutting down.')
        tasks = [index.find(codec.decode_task(task)) for task in request.tasks]
        if request.split:
            tasks += index.split(request.split)
        episodes = len(tasks) * request.copies
        if episodes + len(self.pool.bundles[served.pooled].wishes) > MAX_WAITING:
            raise BrokerError(f"at most {MAX_WAITING} warm episodes can wait. Ask for fewer.")
        with self._loop.event(now):
            self.pool.warm(served.pooled, (task for task in tasks for _ in range(request.copies)), now)
        return episodes

    def cancel(self, request: pb.CancelRequest, now: float) -> int:
        """Returns how many episodes were open."""
        episodes = self._loop.episodes
        if request.job:
            chosen = [episode for episode in episodes.values() if episode.pooled.job == request.job]
        elif request.episode in episodes:
            chosen = [episodes[request.episode]]
        elif self._loop.verdicts.get(request.episode) is not None:
            chosen = []
        else:
            unknown = request.episode[:MAX_NAME_LENGTH]
            raise BrokerError(f'the broker knows no episode "{unknown}". Give an id that `episodes` lists, or a job.')
        with self._loop.event(now):
            for episode in chosen:
                self._loop.tell(episode, Play.masked, Failure(Kind.CLOSED, "an admin cancelled it."))
        return len(chosen)

    # Workers

    def worker_sent(self, port: WorkerPort, report: pb.Report, now: float) -> None:
        with self._loop.event(now):
            if port not in self._joined:
                self._join(port, report.join)
            elif report.slot in self._aggregates:
                self._aggregates.receive(report)
            else:
                workers, member = self._joined[port]
                workers.receive(member, port, report)

    def worker_left(self, port: WorkerPort, now: float) -> None:
        with self._loop.event(now):
            if port in self._joined:
                workers, member = self._joined.pop(port)
                workers.hang_up(member, port)

    def retire_worker(self, workers: BundleWorkers, worker_id: str, now: float) -> None:
        with self._loop.event(now):
            workers.retire(worker_id)

    def worker_exited(self, workers: BundleWorkers, worker_id: str, cause: str, now: float) -> None:
        with self._loop.event(now):
            workers.exited(worker_id, cause)

    def _join(self, port: WorkerPort, join: pb.Join) -> None:
        try:
            if not 0 < len(join.worker) <= MAX_NAME_LENGTH or len(join.host) > MAX_NAME_LENGTH:
                raise BrokerError("a stream begins with a join that names its worker.")
            bundle = self.bundles.named(join.bundle).name
        except BrokerError as error:
            port.send(pb.Command(dismiss=str(error)))
            port.finish()
            return
        workers = self._version_for(bundle, join)
        if workers is None:
            dismissal = pb.Command(dismiss="" if join.stands_in_for else outdated(bundle))
            port.send(pb.Command(start_again=codec.SIGNAL) if join.follows else dismissal)
            port.finish()
        elif workers.closed:
            port.cut("the broker is shutting down")
        else:
            self._joined[port] = workers, workers.join(port, join)

    def _version_for(self, bundle: str, join: pb.Join) -> BundleWorkers | None:
        if join.version:
            return self.version_named(bundle, join.version)
        return next((each for each in self.versions_of(bundle) if join.worker in each.members), self.workers[bundle])

    # The journal and the clock

    def committed(self, now: float) -> None:
        """More of the journal is safe."""
        with self._loop.event(now):
            self._loop.outbox.release()

    def tick(self, elapsed: float, now: float) -> None:
        with self._loop.event(now):
            for workers in self.versions:
                workers.tick(elapsed)
            for name, current in self.workers.items():
                stand_ins.tend(self.versions_of(name), current, elapsed)
        with self._loop.event(now):
            for workers in self.versions:
                served = workers.served
                note_holdup(self.pool, workers, self.busy_hosts, elapsed, now)
                if self.draining or served.retiring or self.bundles[served.name] is not served:
                    self.pool.cool(served.pooled)
                if served.is_gym_server:
                    lend_stalled_slots(self.pool, served, now)
            self.pool.tick(now)
        with self._loop.event(now):
            self._absences.tick(elapsed, self.job_timeout)
            self._aggregates.tick()
        self._drop_retired(now)

    def _drop_retired(self, now: float) -> None:
        for workers in list(self.versions):
            served = workers.served
            if served.on_trial or served.pooled.held or served.pooled.lanes:
                continue
            if self.bundles[served.name] is not served:
                with self._loop.event(now):
                    workers.close_for_successor()
            elif served.retiring and len(served.pooled.family.versions) == 1:
                with self._loop.event(now):
                    self.workers.pop(served.name).close()
                del self.bundles[served.name]
            else:
                continue
            self.versions.remove(workers)
            self.pool.remove_bundle(served.pooled)

    # Shutting down, in this order

    def drain(self) -> None:
        self._clients.drain()

    def mask_all(self, now: float) -> None:
        failure = Failure(Kind.SHUTDOWN, "the broker shut down before the episode finished.")
        with self._loop.event(now):
            for workers in self.versions:
                self.pool.mask_all(workers.served.pooled, failure)
                workers.give_up_absent()

    def close(self, now: float) -> None:
        with self._loop.event(now):
            for workers in self.versions:
                workers.close(only_ours=True)
