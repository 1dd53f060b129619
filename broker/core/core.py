"""Everything that can happen to the broker. Each method that takes the time is one event of the loop in `loop.py`.

`broker.service` and the life cycle call these. The simulation in the tests calls the same ones.
"""

import math
from collections.abc import Iterable

from broker.core import hand_started
from broker.core.aggregates import Aggregates
from broker.core.bundles import Bundles, Served
from broker.core.client_stream import ClientStream
from broker.core.clients import Admission, Clients
from broker.core.incidents import IncidentKind
from broker.core.interfaces import JournalWriter
from broker.core.loop import EffectLoop
from broker.core.reclaim import Reclaimer
from broker.core.recovery import LastRun, recover
from broker.core.results import Results
from broker.core.sizer import Sizer
from broker.core.stalls import lend_stalled_slots
from broker.core.workers import BundleWorkers, Member, WorkerConnection
from broker.episodes import MAX_NAME_LENGTH, BrokerError, Failure, Kind, TaskIndex
from broker.play.play import Play
from broker.pool.pool import MAX_WAITING, Pool
from broker.pool.queue import Share
from broker.settings.options import JOB_TIMEOUT, BundleTable
from broker.settings.reading import Settings
from broker.sources.versions.version import Version
from broker.wire import broker_pb2 as pb
from broker.wire import codec

_SHORTEST_PAUSE = 5.0
_SHUT_DOWN = Failure(Kind.SHUTDOWN, "the broker shut down before the episode finished.")


class Core:
    def __init__(self, journal: JournalWriter, worker_timeout: float, epoch: int) -> None:
        """Slots are numbered from `epoch`, which must be above every number that an earlier run has used."""
        self.pool = Pool(epoch)
        self.loop = EffectLoop(self.pool, journal)
        self.bundles = Bundles()
        self.workers: dict[str, BundleWorkers] = {}
        """Of each bundle's current version."""
        self.versions: list[BundleWorkers] = []
        """Of every version: current, on trial, or finishing its episodes."""
        self.job_timeout = JOB_TIMEOUT
        self._journal = journal
        self._ticked_at = math.inf
        self._worker_timeout = worker_timeout
        self._reclaimer = Reclaimer(self.loop)
        self._aggregates = Aggregates(self.loop, self.workers)
        self._clients = Clients(self.loop, self.bundles, self._reclaimer, self._aggregates)
        self._sizer = Sizer(self.loop, self.versions)
        self._joined: dict[WorkerConnection, tuple[BundleWorkers, Member]] = {}

    @property
    def draining(self) -> bool:
        """It will take no more episodes."""
        return self._clients.admission in (Admission.NEXT_BROKER, Admission.NEVER)

    @property
    def journal_error(self) -> str:
        return self._journal.error

    @property
    def open_episodes(self) -> int:
        return len(self.loop.episodes)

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

    def is_finishing(self, workers: BundleWorkers) -> bool:
        """Whether it is kept only for its open episodes."""
        served = workers.served
        return not served.on_trial and (served.retiring or self.bundles.get(served.name) is not served)

    # Settings

    def add_version(self, name: str, table: BundleTable, version: Version, *, on_trial: bool = True) -> BundleWorkers:
        """A trial lasts until `promote` or `reject`."""
        workers = self.version_named(name, version.name)
        if workers is None:
            results = self.bundles[name].results if name in self.bundles else Results()
            workers = BundleWorkers(Served(name, table, version, results, self.pool), self.loop, self._worker_timeout)
            self.versions.append(workers)
        workers.served.on_trial = on_trial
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
        self._sizer.resize()

    def reloaded(self, changes: str, now: float) -> None:
        self.loop.incidents.note(IncidentKind.RELOADED, now, detail=changes)

    def reload_refused(self, now: float) -> None:
        """Without the cause, which may quote a password in the config, since clients can read the status."""
        self.loop.incidents.note(IncidentKind.RELOAD_REFUSED, now)

    def reject(self, versions: Iterable[BundleWorkers], now: float) -> None:
        """They were on trial, and could not start."""
        for served in (workers.served for workers in versions):
            served.on_trial = False
            if self.bundles[served.name] is served:
                served.retire()
        self._drop_retired(now)
        self.set_admission(self._clients.admission, now)

    def recover(self, last_run: LastRun, now: float) -> None:
        with self.loop.event(now):
            recover(self.loop, self.versions, last_run)
        if last_run.silence < self.job_timeout:  # else its jobs count as gone, and each episode waits for its caller
            self._reclaimer.note_restart()

    # Clients

    def set_admission(self, admission: Admission, now: float) -> None:
        """The seeds that wait are looked at again."""
        self._clients.admission = admission
        with self.loop.event(now):
            self._clients.offer_early_seeds()

    def client_sent(self, stream: ClientStream, frame: pb.Request, now: float) -> None:
        with self.loop.event(now):
            self._clients.receive(stream, frame)

    def client_left(self, stream: ClientStream, now: float) -> None:
        with self.loop.event(now):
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
        with self.loop.event(now):
            self.pool.warm(served.pooled, (task for task in tasks for _ in range(request.copies)), now)
        return episodes

    def cancel(self, request: pb.CancelRequest, now: float) -> int:
        """Returns how many episodes were open."""
        episodes = self.loop.episodes
        if request.job:
            chosen = [episode for episode in episodes.values() if episode.pooled.job == request.job]
        elif request.episode in episodes:
            chosen = [episodes[request.episode]]
        elif self.loop.verdicts.get(request.episode) is not None:
            chosen = []
        else:
            unknown = request.episode[:MAX_NAME_LENGTH]
            raise BrokerError(f'the broker knows no episode "{unknown}". Give an id that `episodes` lists, or a job.')
        with self.loop.event(now):
            for episode in chosen:
                self.loop.tell(episode, Play.masked, Failure(Kind.CLOSED, "an admin cancelled it."))
        return len(chosen)

    # Workers

    def worker_sent(self, connection: WorkerConnection, report: pb.Report, now: float) -> None:
        with self.loop.event(now):
            if connection not in self._joined:
                self._join(connection, report.join)
            elif report.slot in self._aggregates:
                self._aggregates.receive(report)
            elif report.HasField("load"):
                _, member = self._joined[connection]
                self._sizer.receive(member, report.load)
            else:
                workers, member = self._joined[connection]
                workers.receive(member, connection, report)

    def worker_left(self, connection: WorkerConnection, now: float) -> None:
        with self.loop.event(now):
            if connection in self._joined:
                workers, member = self._joined.pop(connection)
                workers.hang_up(member, connection)

    def retire_worker(self, workers: BundleWorkers, worker_id: str, now: float) -> None:
        with self.loop.event(now):
            workers.retire(worker_id)

    def worker_exited(self, workers: BundleWorkers, worker_id: str, cause: str, now: float) -> None:
        with self.loop.event(now):
            workers.exited(worker_id, cause)

    def _join(self, connection: WorkerConnection, join: pb.Join) -> None:
        try:
            if not 0 < len(join.worker) <= MAX_NAME_LENGTH or len(join.host) > MAX_NAME_LENGTH:
                raise BrokerError("a stream begins with a join that names its worker.")
            bundle = self.bundles.named(join.bundle).name
        except BrokerError as error:
            connection.send(pb.Command(dismiss=str(error)))
            connection.finish()
            return
        workers = self._version_for(bundle, join)
        if workers is None:
            connection.send(pb.Command(start_again=codec.SIGNAL) if join.follows else pb.Command(dismiss=""))
            connection.finish()
        elif workers.closed:
            connection.cut("the broker is shutting down")
        else:
            self._joined[connection] = workers, workers.join(connection, join)

    def _version_for(self, bundle: str, join: pb.Join) -> BundleWorkers | None:
        if join.version:
            return self.version_named(bundle, join.version)
        return next((each for each in self.versions_of(bundle) if join.worker in each.members), self.workers[bundle])

    # The journal and the clock

    def committed(self, now: float) -> None:
        """More of the journal is safe."""
        with self.loop.event(now):
            self.loop.outbox.release()

    def tick(self, elapsed: float, now: float) -> None:
        pause = now - self._ticked_at - elapsed
        if pause >= _SHORTEST_PAUSE:
            self.loop.incidents.note(IncidentKind.PAUSED, now, detail=f"It did not run for {pause:.0f} s.")
        self._ticked_at = now
        with self.loop.event(now):
            for workers in self.versions:
                workers.tick(elapsed)
                if not self._clients.admission.seeds_wait:  # else the next broker may do better
                    workers.mask_if_no_worker_starts()
            for name, current in self.workers.items():
                hand_started.tend(self.versions_of(name), current, elapsed)
        with self.loop.event(now):
            for workers in self.versions:
                served = workers.served
                if self.draining or served.retiring or self.bundles[served.name] is not served:
                    self.pool.cool(served.pooled)
                if served.is_gym_server:
                    lend_stalled_slots(self.pool, served, now)
            self._sizer.tick()
            self.pool.tick(now)
        with self.loop.event(now):
            self._reclaimer.tick(elapsed, self.job_timeout)
            self._aggregates.tick()
        self._drop_retired(now)

    def _drop_retired(self, now: float) -> None:
        if self._clients.admission.seeds_wait:  # a start that fails must have dismissed no hand-started worker
            return
        for workers in list(self.versions):
            served = workers.served
            if served.on_trial or served.is_in_use:
                continue
            if self.bundles[served.name] is not served:
                with self.loop.event(now):
                    workers.close_for_successor()
            elif served.retiring and len(served.pooled.family.versions) == 1:
                with self.loop.event(now):
                    self.workers.pop(served.name).close()
                del self.bundles[served.name]
            else:
                continue
            self.versions.remove(workers)
            self.pool.remove_bundle(served.pooled)

    # Shutting down

    def pause_queue(self) -> None:
        """No slot is handed out until the next `configure`."""
        self.pool.total = 0

    @property
    def has_episodes_to_finish(self) -> bool:
        return bool(self.open_episodes if self.pool.total else self.pool.held)

    def mask_all(self, now: float) -> None:
        with self.loop.event(now):
            for workers in self.versions:
                self.pool.mask_all(workers.served.pooled, _SHUT_DOWN)

    def mask_deserted(self, now: float) -> None:
        """Masks the episodes of each job that has no client."""
        episodes = list(self.loop.episodes.values())
        away = self.loop.without_client({episode.pooled.job for episode in episodes})
        with self.loop.event(now):
            for episode in episodes:
                if episode.pooled.job in away:
                    self.loop.tell(episode, Play.masked, _SHUT_DOWN)

    def give_up_absent_workers(self, now: float) -> None:
        with self.loop.event(now):
            for workers in self.versions:
                workers.give_up_absent()

    def close(self, now: float) -> None:
        with self.loop.event(now):
            for workers in self.versions:
                workers.close(only_ours=True)

    def leave(self, now: float, *, keeps_idle: bool) -> None:
        with self.loop.event(now):
            for workers in self.versions:
                workers.leave(keeps_idle=keeps_idle)
