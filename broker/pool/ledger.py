"""The bookkeeping of each transition in the pool. `pool.py` decides which ones happen."""

import itertools
from collections import deque
from collections.abc import Mapping

from broker.episodes import Failure, Task
from broker.pool.attempts import Attempts
from broker.pool.effects import Activate, Admit, Grant, Mask, PoolEffect, TearDown, TurnAway
from broker.pool.queue import Job, Lane, Share
from broker.pool.state import Bundle, PooledEpisode, PooledWorker, Slot, SlotState
from broker.pool.warmth import Warmth


class Ledger:
    def __init__(self, epoch: int) -> None:
        self.effects: deque[PoolEffect] = deque()
        self.bundles: dict[Bundle, Warmth] = {}
        self.held = 0
        self.attempts = Attempts()
        self.numbers = itertools.count(epoch + 1)
        self._shares: Mapping[str, Share] = {}
        self._jobs: dict[str, Job] = {}

    def set_shares(self, shares: Mapping[str, Share]) -> None:
        self._shares = shares
        for job in self._jobs.values():
            job.share = self.share(job.name)

    def share(self, job: str) -> Share:
        return self._shares.get(job) or Share()

    def open(self, bundle: Bundle, episode_id: str, name: str, task: Task, now: float) -> PooledEpisode:
        if name not in bundle.lanes:
            job = self._jobs.setdefault(name, Job(name, self.share(name)))
            job.lanes += 1
            bundle.lanes[name] = Lane(job)
        lane = bundle.lanes[name]
        lane.episodes += 1
        bundle.row_bytes += len(task.row)
        return PooledEpisode(episode_id, bundle, lane, task, rank=next(self.numbers), queued_at=now)

    def enqueue(self, episode: PooledEpisode, now: float) -> None:
        episode.queued_at = now
        episode.bundle.waiting.start(episode, now)
        self.line_up(episode)

    def line_up(self, episode: PooledEpisode) -> bool:
        """Returns whether the episode is in line: it may have a slot, or be a suspect."""
        bundle = episode.bundle
        if episode not in bundle.waiting or episode in bundle.quarantine.companies:
            return False
        bundle.idle.stop(episode)
        bundle.queue.add(episode)
        return True

    def admit(self, episode: PooledEpisode) -> None:
        if episode.bundle.unanswered.stop(episode):
            self.effects.append(Admit(episode))

    def occupy(self, worker: PooledWorker, number: int, task: Task, now: float) -> Slot:
        slot = Slot(number, worker, task)
        worker.held[number] = slot
        self._count(slot, 1)
        worker.bundle.family.deploys[worker.host] += 1
        worker.bundle.deploying.start(slot, now)
        return slot

    def charge(self, slot: Slot, episode: PooledEpisode) -> None:
        episode.slot = slot
        slot.episode = episode
        slot.lane = episode.lane
        episode.lane.held += 1
        episode.lane.job.held += 1

    def grant(self, episode: PooledEpisode, slot: Slot, now: float) -> None:
        self.admit(episode)
        self.detach(episode)
        self.charge(slot, episode)
        self.effects.append(Grant(episode, slot))
        if slot.state is SlotState.WARM:
            self.activate(episode, slot, now)

    def activate(self, episode: PooledEpisode, slot: Slot, now: float) -> None:
        slot.state = SlotState.ACTIVE
        episode.bundle.idle.start(episode, now)
        self.effects.append(Activate(episode, slot))

    def set_aside(self, episode: PooledEpisode) -> None:
        episode.bundle.queue.discard(episode)
        episode.bundle.retries.discard(episode)

    def detach(self, episode: PooledEpisode) -> None:
        bundle = episode.bundle
        self.set_aside(episode)
        for clock in (bundle.waiting, bundle.unanswered, bundle.busy, bundle.idle, bundle.awaiting_group):
            clock.stop(episode)
        if slot := episode.slot:
            episode.slot = None
            slot.episode = None
            self.tear_down(slot)

    def turn_away(self, episode: PooledEpisode, reason: str) -> None:
        self.effects.append(TurnAway(episode, reason))
        self.detach(episode)
        episode.bundle.waiting.resume(episode, episode.queued_at)

    def mask(self, episode: PooledEpisode, kind: str, reason: str) -> None:
        self.effects.append(Mask(episode, Failure(kind, reason)))
        self.end(episode)

    def end(self, episode: PooledEpisode) -> None:
        if not episode.ended:
            episode.ended = True
            self.detach(episode)
            episode.bundle.quarantine.discard(episode)
            if episode.attempt:
                self.attempts.discard(episode, episode.attempt)
            episode.bundle.row_bytes -= len(episode.task.row)
            episode.lane.episodes -= 1
            self._forget_if_empty(episode.bundle, episode.lane)

    def stop_deploying(self, slot: Slot) -> None:
        if slot.worker.bundle.deploying.stop(slot):
            slot.worker.bundle.family.deploys[slot.worker.host] -= 1

    def lend(self, slot: Slot) -> None:
        if not slot.is_lent:
            slot.is_lent = True
            self._count(slot, -1)

    def tear_down(self, slot: Slot) -> None:
        if slot.is_lent:
            slot.is_lent = False
            self._count(slot, 1)
        if slot.state is not SlotState.CLOSING:
            self.stop_deploying(slot)
            self.bundles[slot.worker.bundle].spares.discard(slot)
            slot.state = SlotState.CLOSING
            slot.worker.bundle.closing += 1
            self.effects.append(TearDown(slot))

    def release(self, slot: Slot) -> None:
        bundle = slot.worker.bundle
        del slot.worker.held[slot.number]
        self._count(slot, -1)
        bundle.closing -= 1
        if slot.lane:
            self._forget_if_empty(bundle, slot.lane)

    def _count(self, slot: Slot, change: int) -> None:
        """Against every limit that the slot is under."""
        self.held += change
        slot.worker.taken += change
        slot.worker.bundle.held += change
        slot.worker.bundle.family.held += change
        if slot.lane:
            slot.lane.held += change
            slot.lane.job.held += change

    def _forget_if_empty(self, bundle: Bundle, lane: Lane) -> None:
        if not lane.episodes and not lane.held:
            del bundle.lanes[lane.job.name]
            lane.job.lanes -= 1
            if not lane.job.lanes:
                del self._jobs[lane.job.name]
