"""A pool with one bundle and one worker, and a clock that tests set."""

import math
from collections import deque
from dataclasses import replace

from broker.episodes import Task
from broker.pool.effects import Deploy
from broker.pool.limits import Limits
from broker.pool.pool import Pool

LIMITS = Limits(
    capacity=math.inf,
    slots=1,
    max_queue=10_000,
    queue_timeout=1000,
    deploy_timeout=50,
    call_timeout=20,
    idle_timeout=100,
    warm_timeout=200,
)


class Rig:
    def __init__(self, slots=1, **limits):
        self.pool = Pool()
        self.bundle = self.add_bundle("main", slots, **limits)
        self.now = 0

    def add_bundle(self, name, slots, **limits):
        bundle = self.pool.add_bundle(name, replace(LIMITS, slots=slots, **limits))
        self.pool.add_worker(bundle, name).usable = True
        return bundle

    def seed(self, job="job", index=0, bundle=None):
        return self.pool.seed(bundle or self.bundle, "id", job, Task("all", index), self.now)

    def take(self, kind):
        effects = [effect for effect in self.pool.effects if isinstance(effect, kind)]
        others = [effect for effect in self.pool.effects if not isinstance(effect, kind)]
        self.pool.effects.clear()
        self.pool.effects.extend(others)
        return effects

    def finish(self, episode):
        slot = episode.slot
        self.pool.end(episode, self.now)
        self.pool.closed(slot, self.now)

    def wait(self, seconds):
        self.now += seconds
        self.pool.tick(self.now)

    def warm(self, *indexes):
        self.pool.warm(self.bundle, [Task("all", index) for index in indexes], self.now)
        slots = [effect.slot for effect in self.take(Deploy)]
        for slot in slots:
            self.pool.deployed(slot, self.now)
        return slots

    def jobs_served(self, count):
        """Finishes the oldest episode `count` times, and lists whose episode took its slot."""
        playing, served = deque(effect.slot.episode for effect in self.take(Deploy)), []
        for _ in range(count):
            self.finish(playing.popleft())
            playing.extend(effect.slot.episode for effect in self.take(Deploy))
            served.append(playing[-1].account.job.name)
        return served
