"""Asks workers for their load, and gives them the slots that `broker/pool/sizing.py` finds room for.

It leaves alone a worker that has said how many slots it has, one whose bundle has a capacity, and one that has never
reported a load.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from broker.core.loop import EffectLoop
from broker.core.workers import BundleWorkers, Member
from broker.pool.sizing import Claim, Cost, Gauge, cost_of_an_episode, fit, more_workers
from broker.wire import broker_pb2 as pb
from broker.wire import codec

_INTERVAL = 0.25


class Sizer:
    def __init__(self, loop: EffectLoop, versions: Sequence[BundleWorkers]) -> None:
        self._loop = loop
        self._pool = loop.pool
        self._versions = versions
        self._asked_at = -math.inf
        self._has_news = False

    def receive(self, member: Member, load: pb.Load) -> None:
        """A worker's first comes ahead of its `ready`, so that it never has more slots than fit."""
        now = self._loop.now
        asked_at, member.asked_load_at = member.asked_load_at, None
        member.allowance = load.allowance
        if member.gauge:
            member.gauge.note(load, 0 if asked_at is None else now - asked_at + _INTERVAL, now)
            self._has_news = True
        else:
            member.gauge = Gauge(load, now)
            self.resize()

    def tick(self) -> None:
        if self._loop.now - self._asked_at >= _INTERVAL:
            self._asked_at = self._loop.now
            self._has_news = True
            for workers in self._versions:
                idle = workers.served.pooled.idle.since
                for member, gauge in _following(workers).items():
                    gauge.note_idle(sum(slot.episode in idle for slot in member.worker.held.values()))
                    self._ask(member, gauge)
        if self._has_news:
            self.resize()

    def resize(self) -> None:
        self._has_news = False
        by_allowance: defaultdict[tuple[str, str], dict[Claim, Member]] = defaultdict(dict)
        for workers in self._versions:
            following = _following(workers)
            for member in workers.members.values():
                if member not in following:
                    self._pool.fit_worker(member.worker, None)
            cost = cost_of_an_episode(following.values()) if following else Cost(0)
            workers.episode_memory = cost.size
            waiting = math.ceil(self._waiting(workers) / max(1, len(following)))
            for member, gauge in following.items():
                claim = Claim(gauge, cost, member.worker.taken, 0 if member.leaving else waiting)
                by_allowance[member.worker.host, member.allowance][claim] = member
        spare_memory = {}
        for members in by_allowance.values():
            fitted = fit(members)
            for claim, member in members.items():
                self._pool.fit_worker(member.worker, fitted.sizes[claim])
                spare_memory[member] = fitted.spare_memory
        for workers in self._versions:
            self._add_workers(workers, spare_memory)

    def _ask(self, member: Member, gauge: Gauge) -> None:
        """An empty worker is asked only until it has been seen so."""
        is_of_interest = member.worker.held or gauge.load.deployed or gauge.load.memory_of_all
        if is_of_interest and member.connection and member.asked_load_at is None:
            member.asked_load_at = self._loop.now
            member.connection.send(pb.Command(measure=codec.SIGNAL))

    def _waiting(self, workers: BundleWorkers) -> int:
        pooled = workers.served.pooled
        return max(0, self._pool.demand(pooled) - pooled.held)

    def _add_workers(self, workers: BundleWorkers, spare_memory: dict[Member, float]) -> None:
        table = workers.served.table
        ours = {
            member: gauge
            for member, gauge in _following(workers).items()
            if workers.is_ours(member.worker.id) and member.worker.usable
        }
        if table.capacity or "workers" in table.model_fields_set:
            workers.added = 0
        elif len(ours) == table.workers + workers.added and self._waiting(workers):
            workers.added += more_workers(ours.values(), min(spare_memory[member] for member in ours))


def _following(workers: BundleWorkers) -> dict[Member, Gauge]:
    if workers.served.table.capacity:
        return {}
    return {member: member.gauge for member in workers.members.values() if member.gauge and not member.worker.slots}
