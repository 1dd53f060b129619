"""The real life cycle on a model host, whose config, state folder and processes outlive each broker."""

from dataclasses import dataclass, field
from functools import partial

from broker.core.core import Core
from broker.core.lifecycle import effects
from broker.core.lifecycle.lifecycle import Lifecycle
from broker.core.lifecycle.plans import Plan, starting_version
from broker.core.recovery import LastRun
from broker.episodes import Health
from broker.settings.options import BundleTable, ServeOptions
from broker.settings.reading import Settings
from tests.core.model.worker import Worker
from tests.core.model.world import WORKER_TIMEOUT, World

DRAIN_TIMEOUT = 1
TICK = 0.05


@dataclass
class Launcher:
    children: list = field(default_factory=list)
    is_stopping: bool = False


class Host(World):
    """No broker runs until `start`."""

    def __init__(self, *, workers=2, capacity=4, **options):
        self.options = ServeOptions(drain_timeout=DRAIN_TIMEOUT, **options)
        self.table = BundleTable(source="python:model:Model", workers=workers, capacity=capacity)
        self.config = {"main": 0}
        """The edition of each bundle's files."""
        self.broken = set()
        """Editions whose workers end as they start."""
        self.record = []
        self.snapshots = set()
        self.unborn = []
        """Workers that have been launched, and have yet to dial."""
        self.chores = []
        """The I/O in progress. Calling one ends it."""
        self.launchers = {}
        self.life = None
        self.answers = {}
        self.failure = ""
        super().__init__()
        self.add_facade()

    def _start_broker(self, open_episodes):
        self.core = None

    def plan(self):
        settings = Settings(self.options, dict.fromkeys(self.config, self.table))
        return Plan(settings, {name: self.version(edition=edition) for name, edition in self.config.items()})

    # The operator

    def start(self, *, listens=True):
        self.core = Core(self.journal, WORKER_TIMEOUT, epoch=next(self.numbers) << 32)
        self.life = Lifecycle(self.core, self.plan().settings, self._has_started)
        self.answers = {}
        self.is_listening = False
        self.chores = [partial(self._restore, self.plan(), listens)]
        return self

    def reload(self):
        number = self.event(self.life.reload)
        self.answers[number] = None
        self._carry_out()
        return number

    def terminate(self):
        self.tell(self.life.terminate)

    def drain(self, timeout=None):
        self.tell(self.life.drain, timeout)

    def kill(self):
        for peer in (*self.workers, *self.facades):
            self.disconnect(peer)
        self.wires.clear()
        self.journal.crash()
        self.chores = []
        self.launchers = {}
        self.life = None

    # Moving on

    def moves(self):
        if not self.life:
            return []
        chores = [partial(self._do_chore, chore) for chore in self.chores]
        launchers = [partial(self._poll, version) for version in self.launchers]
        births = [partial(self._dial_in, worker) for worker in self.unborn]
        return chores + (launchers + births + super().moves() if self.is_listening else [])

    def tick(self, seconds=TICK):
        """Clients and workers that have dialled are heard first, since time is what gives them up."""
        if self.is_listening:
            self.settle(working=False)
        self.now += seconds
        self.tell(self.life.tick, seconds)

    def do_chores(self):
        while self.life and self.chores:
            self._do_chore(self.chores[0])

    def run(self, ticks=10, *, births=True, chores=True):
        """With everything done promptly, until the broker ends."""
        for _ in range(ticks):
            if chores:
                self.do_chores()
            for version in list(self.launchers):
                self._poll(version)
            for worker in list(self.unborn) if births and self.life else ():
                self._dial_in(worker)
            if self.life:
                self.settle()
                self.tick()
        return self

    def finish(self, *rollouts):
        """Plays them to their verdicts."""
        for _ in range(100):
            self.play(*rollouts)
            if all(each.verdict for each in rollouts):
                return
            self.run(1)
        raise AssertionError("a rollout hangs")

    def tell(self, event, *arguments):
        self.event(event, *arguments)
        self._carry_out()

    def _carry_out(self):
        while self.life and self.life.effects:
            match effect := self.life.effects.popleft():
                case effects.Read():
                    self.chores.append(partial(self._read, effect.reload, self.plan()))
                case effects.Copy():
                    self.chores.append(partial(self._copy, effect.version))
                case effects.Save():
                    self.chores.append(partial(self._save, effect.record))
                case effects.StartLauncher():
                    self.launchers[effect.workers] = Launcher(self._survivors.pop(effect.workers, []))
                case effects.StopLauncher():
                    self.launchers[effect.workers].is_stopping = True
                case effects.Accept() | effects.Refuse():
                    self._answer(effect)
                case effects.Exit():
                    self._exit(effect.failure)

    def _answer(self, effect):
        for number in effect.reloads:
            assert self.answers[number] is None, "a reload was answered twice"
            self.answers[number] = effect

    def _exit(self, failure):
        assert all(self.answers.values()), "a reload was never answered"
        self.failure = failure
        if self.is_listening:
            self.settle(working=False)
        self.commit()
        self.kill()

    # Chores

    def _do_chore(self, chore):
        self.chores.remove(chore)
        chore()

    def _restore(self, found, listens):
        record = [each for each in self.record if each.version.name in self.snapshots]
        versions = {name: starting_version(name, version, record) for name, version in found.versions.items()}
        self.snapshots |= {each.name for each in versions.values()}
        last_run = LastRun(self.journal.crash(), 0, self.now)
        self.tell(self.life.restore, record, found._replace(versions=versions), last_run)
        self._survivors = {}
        for worker in [*self.workers, *self.unborn]:
            if worker.follows:  # it was started by hand
                continue
            if version := self.core.version_named(worker.bundle, worker.version):
                version.adopt(worker.name)
                self._survivors.setdefault(version, []).append(worker)
            else:
                self._reap(worker)
        self.chores.append(partial(self._listen, listens))

    def _listen(self, listens):
        self.is_listening = listens
        self.tell(self.life.listening) if listens else self.tell(self.life.start_failed, "the port is taken.")

    def _read(self, number, plan):
        self.tell(self.life.read, number, plan)

    def _copy(self, version):
        assert version.name not in self._in_use(), "a snapshot was taken again under a worker"
        self.snapshots.add(version.name)
        self.tell(self.life.copied, version)

    def _save(self, record):
        self.record = record
        self.snapshots &= {each.version.name for each in record}
        self.tell(self.life.saved)

    # Launchers

    def _in_use(self):
        return {child.version for launcher in self.launchers.values() for child in launcher.children}

    def _has_started(self, version):
        return sum(version.health(name) is Health.READY for name in version.members) >= self.table.workers

    def _dial_in(self, worker):
        self.unborn.remove(worker)
        if self.editions[worker.version] not in self.broken:
            self.workers.append(worker)

    def _deliver_down(self, peer):
        """A worker that is cut off pauses before it dials again."""
        super()._deliver_down(peer)
        if peer in self.workers and not peer.wire:
            self.workers.remove(peer)
            self.unborn.append(peer)

    def _reap(self, worker):
        if worker in self.unborn:
            self.unborn.remove(worker)
        elif worker in self.workers:
            self.end(worker)

    def _poll(self, version):
        launcher = self.launchers[version]
        for child in list(launcher.children):
            if version.health(child.name) is Health.GONE:
                self._reap(child)
            if child not in self.workers and child not in self.unborn:
                launcher.children.remove(child)
                self.event(self.core.worker_exited, version, child.name, "ended")
        if launcher.is_stopping:
            del self.launchers[version]
            self.tell(self.life.launcher_ended, version)
        else:
            self._keep(version, launcher.children)

    def _keep(self, version, children):
        wanted = min(self.table.workers, version.needed()) if self.core.is_finishing(version) else self.table.workers
        staying = [each.name for each in children if version.health(each.name) is not Health.DRAINING]
        staying.sort(key=lambda name: -len(version.members[name].worker.held))
        for name in staying[wanted:]:
            self.event(self.core.retire_worker, version, name)
        for _ in range(wanted - len(staying)):
            assert version.served.version_name in self.snapshots, "a worker was launched without its snapshot"
            worker = Worker(self, f"worker-{next(self.numbers)}", version.served.name, version.served.version_name)
            version.expect(worker.name, WORKER_TIMEOUT)
            children.append(worker)
            self.unborn.append(worker)
