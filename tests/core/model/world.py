"""The real core among model workers, facades and a model journal, with a clock that tests set."""

import itertools
import sys
from functools import partial

from broker.core.client_stream import ClientStream
from broker.core.core import Core
from broker.core.recovery import LastRun
from broker.monitor.status import Monitor
from broker.settings.options import BundleTable
from broker.sources.versions.version import Version
from tests.core.model.trainer import Facade, Rollout
from tests.core.model.wire import END, Journal, Wire, copy
from tests.core.model.worker import Worker

WORKER_TIMEOUT = 30
DEEPEST = 20
"""Frames between an event and a write to the journal. A loop needs about half of them."""


class World:
    def __init__(
        self, *, bundles=("main",), source="python:model:Model", components=(), declared=(), in_groups=False, **settings
    ):
        """Verdicts have the first of `components`, and the workers' catalog names those `declared`."""
        self.tables = {name: BundleTable(source=source, **settings) for name in bundles}
        self.editions = {}
        """By version: how many edits came before it. It shows in every reward."""
        self.recorded = {name: [self.version(name)] for name in bundles}
        """Each bundle's versions, as the state folder has them."""
        self.components = components
        self.declared = declared
        self.in_groups = in_groups
        self.now = 1000.0
        self.numbers = itertools.count()
        self.journal = Journal(self)
        self.workers = []
        self.facades = []
        self.wires = {}
        """Those that the broker has not seen end. A client's has its stream."""
        self.calls_made = {}
        """Which of a model's calls each request stands for."""
        self.deploys = 0
        self._unanswered = {}
        self._start_broker({})

    # Processes

    def add_worker(self, bundle="main", **join):
        self.workers.append(Worker(self, f"worker-{next(self.numbers)}", bundle, **join))
        return self.workers[-1]

    def add_facade(self, max_held=0, job=""):
        self.facades.append(Facade(self, f"facade-{next(self.numbers)}", max_held, job))
        return self.facades[-1]

    def rollout(self, plan=(), **options):
        return Rollout(self, self.facades[0], plan, **options)

    def dial(self, peer):
        is_client = isinstance(peer, Facade)
        wire = Wire(peer, self._check_reply if is_client else None)
        self.wires[wire] = ClientStream(wire, self.now) if is_client else None
        return wire

    def disconnect(self, peer, arriving=0):
        if peer.wire:
            peer.wire.drop(arriving)
            peer.wire = None

    def end(self, peer):
        self.disconnect(peer)
        (self.facades if isinstance(peer, Facade) else self.workers).remove(peer)

    def kill_worker(self, worker):
        """As the broker's own, whose launcher sees it end."""
        self.end(worker)
        for version in self.core.versions_of(worker.bundle):
            self.event(self.core.worker_exited, version, worker.name, "was killed")

    def restart_broker(self):
        for peer in (*self.workers, *self.facades):
            self.disconnect(peer)
        self.wires.clear()
        self._start_broker(self.journal.crash())

    def _start_broker(self, open_episodes):
        self.core = Core(self.journal, WORKER_TIMEOUT, epoch=next(self.numbers) << 32)
        self.monitor = Monitor(self.core)
        for name, table in self.tables.items():
            for version in self.recorded[name]:
                self.core.promote(self.core.add_version(name, table, version))
        self.event(self.core.recover, LastRun(open_episodes, 0, self.now))

    # Versions

    def version(self, bundle="main", edition=0):
        version = Version(self.tables[bundle].spec, f"edition {edition}")
        self.editions[version.name] = edition
        return version

    def try_out(self, edition, bundle="main"):
        return self.core.add_version(bundle, self.tables[bundle], self.version(bundle, edition))

    def reload(self, edition, bundle="main"):
        """Returns the new version's name."""
        promoted = self.try_out(edition, bundle)
        self.core.promote(promoted)
        earlier = [each for each in self.core.versions_of(bundle) if each is not promoted]
        self.recorded[bundle] = [each.served.version for each in (*earlier, promoted)]
        return promoted.served.version_name

    # Moving on

    def event(self, method, *arguments):
        self.now += 1e-6
        return method(*arguments, self.now)

    def pass_time(self, seconds):
        self.commit()  # the service does so many times a second
        self.now += seconds
        self.event(self.core.tick, seconds)
        self.monitor.tick(seconds, self.now)

    def commit(self, count=None):
        self.journal.commit(count)
        self.event(self.core.committed)

    def moves(self):
        """All that could happen next without a fault."""
        peers = (*self.workers, *self.facades)
        moves = [peer.connect for peer in peers if not peer.wire]
        moves += [partial(self._deliver_up, wire) for wire in self.wires if wire.up]
        moves += [partial(self._deliver_down, peer) for peer in peers if peer.wire and peer.wire.down]
        moves += [partial(worker.finish, slot) for worker in self.workers for slot in worker.busy]
        return moves + [self.commit] * (self.journal.safe < self.journal.latest)

    def settle(self, *, working=True, trouble=None):
        """Until nothing is in flight. Without `working`, workers finish nothing."""
        while True:
            for peer in (*self.workers, *self.facades):
                if not peer.wire:
                    peer.connect()
                while peer.wire and peer.wire.down:
                    self._deliver_down(peer)
            for worker in self.workers if working else ():
                for slot in list(worker.busy):
                    worker.finish(slot, trouble(worker) if trouble else None)
            for wire in list(self.wires):
                while wire.up and wire in self.wires:
                    self._deliver_up(wire)
            self.commit()
            peers = (*self.workers, *self.facades)
            if all(peer.wire and not peer.wire.down and not peer.wire.up for peer in peers):
                return

    def step(self, *rollouts, **options):
        for rollout in rollouts:
            rollout.step()
        self.settle(**options)

    def play(self, *rollouts):
        """To their verdicts, or as far as they get."""
        while ready := [each for each in rollouts if not (each.verdict or each.request)]:
            self.step(*ready)

    def _deliver_up(self, wire):
        frame = wire.up.popleft()
        stream = self.wires[wire]
        if frame is END:
            del self.wires[wire]
            self.event(*((self.core.client_left, stream) if stream else (self.core.worker_left, wire)))
        elif stream:
            self._unanswered[wire, frame.id] = frame.verify.receipt.episode or frame.episode
            self.event(self.core.client_sent, stream, copy(frame))
        else:
            self.event(self.core.worker_sent, wire, copy(frame))

    def _deliver_down(self, peer):
        frame = peer.wire.down.popleft()
        if frame is END:
            peer.wire = None
        else:
            peer.receive(frame)

    # What must hold of everything that the core does

    def _check_reply(self, wire, reply):
        assert (wire, reply.id) in self._unanswered, "a request got a second answer"
        episode = self._unanswered.pop((wire, reply.id))
        if reply.HasField("verdict"):
            assert self.journal.verdict(episode), "a verdict left before its journal entry was safe"

    def check_depth(self):
        frame = sys._getframe()
        for _ in range(DEEPEST):
            frame = frame.f_back
            if frame.f_code is World.event.__code__:
                return
        raise AssertionError("the stack grows with the number of episodes")


def ready_world(*, workers=1, **settings):
    """With a facade, and workers for each bundle."""
    world = World(**settings)
    world.add_facade()
    for bundle in list(world.tables) * workers:
        world.add_worker(bundle)
    world.settle()
    return world
