"""The bookkeeping of each transition in the pool. `pool.py` decides which ones happen."""

import itertools
from collections import deque
from collections.abc import Mapping

from broker.episodes import Attempt, Failure, Task
from broker.pool.effects import Activate, Admit, Grant, Mask, PoolEffect, TearDown, TurnAway
from broker.pool.queue import Account, Job, Share
from broker.pool.state import Bundle, PooledEpisode, PooledWorker, Slot, SlotState
from broker.pool.warmth import Warmth

_Rollout = tuple[str, str, int]
"""A job, a group and a sibling."""


class Attempts:
    """The open tries at each rollout, for trainers that retry a group without ending its episodes.

    No try is refused for its number, since a trainer that is restored from a checkpoint counts again from there.
    """

    def __init__(self) -> None:
        self._open: dict[_Rollout, dict[PooledEpisode, int]] = {}
        """A resent seed opens a second episode of the same attempt, so a rollout may have several."""

    def add(self, episode: PooledEpisode, attempt: Attempt) -> list[PooledEpisode]:
        """Returns the open episodes of earlier attempts, oldest first."""
        numbers = self._open.setdefault(_rollout(episode.job, attempt), {})
        numbers[episode] = attempt.number
        return [other for other, number in numbers.items() if number < attempt.number]

    def discard(self, episode: PooledEpisode, attempt: Attempt) -> None:
        rollout = _rollout(episode.job, attempt)
        numbers = self._open[rollout]
        del numbers[episode]
        if not numbers:
            del self._open[rollout]


def _rollout(job: str, attempt: Attempt) -> _Rollout:
    return job, attempt.group, attempt.sibling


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
        if name not in bundle.accounts:
            job = self._jobs.setdefault(name, Job(name, self.share(name)))
            job.accounts += 1
            bundle.accounts[name] = Account(job)
        account = bundle.accounts[name]
        account.episodes += 1
        bundle.row_bytes += len(task.row)
        return PooledEpisode(episode_id, bundle, account, task, rank=next(self.numbers), queued_at=now)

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
        slot.account = episode.account
        episode.account.held += 1
        episode.account.job.held += 1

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
            episode.account.episodes -= 1
            self._forget_if_empty(episode.bundle, episode.account)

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
        if slot.account:
            self._forget_if_empty(bundle, slot.account)

    def _count(self, slot: Slot, change: int) -> None:
        """Against every limit that the slot is under."""
        self.held += change
        slot.worker.taken += change
        slot.worker.bundle.held += change
        slot.worker.bundle.family.held += change
        if slot.account:
            slot.account.held += change
            slot.account.job.held += change

    def _forget_if_empty(self, bundle: Bundle, account: Account) -> None:
        if not account.episodes and not account.held:
            del bundle.accounts[account.job.name]
            account.job.accounts -= 1
            if not account.job.accounts:
                del self._jobs[account.job.name]
