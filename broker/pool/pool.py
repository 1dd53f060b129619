"""The pool: which episode has which slot, with no I/O and no clock of its own. `broker.play` is what happens there.

    queued -> starting -> (warm ->) active -> scoring -> closing

1. A slot is held from the decision to deploy until the worker reports the teardown, so a source never sees more than
   its capacity, and every deploy is followed by exactly one teardown unless its worker is gone.
2. No slot stays free while an episode in line may take it, except by rules 8, 9 and 12.
3. An episode ends exactly once: by `end`, or by a `Mask` effect.
4. A seed is answered at once while fewer than `max_queue` answered episodes wait, and is held back otherwise.
5. A queued episode whose caller has gone, or has long been silent, is set aside. It keeps its place for when the
   caller comes back, and is not deployed meanwhile. One that an earlier run left queued starts so.
6. Warm episodes take only slots that nobody wants, are claimed once, and give way to demand.
7. A retry ends the episodes of its earlier attempts, and takes their place in the queue.
8. An episode whose deploy failed is deployed again, ahead of the queue, until its task counts as broken (`retries.py`).
   The queue waits for a worker whose deploys keep failing (`backoff.py`), and is masked once they have failed on every
   worker for `outage_timeout`.
9. Suspects are deployed ahead of the queue, on a worker that takes no others (`quarantine.py`).
10. Bundles of one name are its versions. They share its capacity, and are served as one queue.
11. A slot whose scoring waits for the rest of its group is lent: until its teardown it counts against no limit, so that
    the rest can be played. That is the one exception to the first rule.
12. A worker of an earlier run may hold slots that are on no record. Where a capacity is set, nothing is deployed until
    that worker is counted or gone.

Each method is an event. What must be done about it is appended to `effects`, for the caller to carry out in order.
"""

import math
from collections.abc import Iterable, Mapping

from broker.episodes import MIB, Attempt, Failure, Kind, Task
from broker.pool.effects import Deploy, Evict, Remove
from broker.pool.ledger import Ledger
from broker.pool.limits import Limits
from broker.pool.queue import Account, Job, Share, choose
from broker.pool.sizing import Size
from broker.pool.state import Bundle, Family, PooledEpisode, PooledWorker, Slot, SlotState
from broker.pool.warmth import Warmth, Wish

MAX_WAITING = 1 << 17
MAX_ROW_BYTES = 1024 * MIB
_RETRIED = "the trainer has started a later attempt at this rollout."
_FINAL = (Kind.BAD_ROW, Kind.TOO_LARGE)
"""Failures that no later deploy would mend."""


class Pool:
    def __init__(self, epoch: int = 0) -> None:
        self._ledger = Ledger(epoch)
        self.effects = self._ledger.effects
        self.bundles = self._ledger.bundles
        self.total: float = math.inf
        self.uncounted: set[PooledWorker] = set()

    @property
    def held(self) -> int:
        return self._ledger.held

    @property
    def awaits_count(self) -> bool:
        """Rule 12 holds back every deploy."""
        return any(min(self.total, worker.bundle.limits.capacity) < math.inf for worker in self.uncounted)

    def unused_number(self) -> int:
        """One that no slot has or will have."""
        return next(self._ledger.numbers)

    # Settings and workers. Call `settle` after changing a bundle's limits or making a worker usable.

    def add_bundle(self, name: str, limits: Limits) -> Bundle:
        family = next((each.family for each in self.bundles if each.name == name), Family())
        bundle = Bundle(name, limits, family)
        family.versions.append(bundle)
        self.bundles[bundle] = Warmth()
        return bundle

    def remove_bundle(self, bundle: Bundle) -> None:
        bundle.family.versions.remove(bundle)
        del self.bundles[bundle]

    def set_limits(self, bundle: Bundle, limits: Limits) -> None:
        bundle.limits = limits

    def configure(self, total: float, shares: Mapping[str, Share]) -> None:
        self.total = total
        self._ledger.set_shares(shares)

    def share(self, job: str) -> Share:
        return self._ledger.share(job)

    def add_worker(self, bundle: Bundle, worker_id: str) -> PooledWorker:
        worker = PooledWorker(worker_id, bundle)
        bundle.workers[worker_id] = worker
        return worker

    def move_worker(self, worker: PooledWorker, host: str) -> None:
        deploys = sum(slot.state is SlotState.STARTING for slot in worker.held.values())
        worker.bundle.family.deploys[worker.host] -= deploys
        worker.bundle.family.deploys[host] += deploys
        worker.host = host

    def size_worker(self, worker: PooledWorker, slots: int) -> None:
        worker.slots = slots

    def fit_worker(self, worker: PooledWorker, size: Size | None) -> None:
        worker.fitted = size

    def cap_deploys(self, worker: PooledWorker, max_deploys: float) -> None:
        worker.max_deploys = max_deploys

    def set_usable(self, worker: PooledWorker, usable: bool) -> None:
        worker.usable = usable

    def set_counted(self, worker: PooledWorker, counted: bool) -> None:
        if counted:
            self.uncounted.discard(worker)
        else:
            self.uncounted.add(worker)

    def demand(self, bundle: Bundle) -> int:
        """Slots that the bundle would hold if it had the workers."""
        wanted = sum(account.demand for account in bundle.queue.contenders()) + len(self.bundles[bundle].wishes)
        wanted += len(bundle.retries.due)
        return int(min(bundle.held + min(wanted, self.total - self.held), bundle.limits.capacity))

    def is_wanted(self, bundle: Bundle, job: Job) -> bool:
        """Whether an episode waits for what a slot of this job in this bundle would free."""
        sharing = bundle.family.versions if bundle.shared_room <= 0 else [bundle]
        if any(each.free <= 0 and each.queue.contenders() for each in sharing):
            return True
        if self.held >= self.total and any(each.free > 0 and each.queue.contenders() for each in self.bundles):
            return True
        accounts = (each.accounts.get(job.name) for each in self.bundles)
        return not job.has_room and any(account and account.in_line for account in accounts)

    def lose_worker(self, worker: PooledWorker, failure: Failure) -> None:
        """Its slots stay held until its episodes are back in line, or newer episodes would take them."""
        worker.usable = False
        lost = [(slot.episode, slot) for slot in worker.held.values() if slot.episode]
        self.effects.extend(Evict(episode, slot, failure, len(lost)) for episode, slot in lost)
        self.effects.append(Remove(worker))

    def remove_worker(self, worker: PooledWorker, now: float) -> None:
        del worker.bundle.workers[worker.id]
        self.uncounted.discard(worker)
        for slot in list(worker.held.values()):
            self._ledger.tear_down(slot)
            self._ledger.release(slot)
        self.settle(now)

    # Episodes

    def seed(
        self, bundle: Bundle, episode_id: str, job: str, task: Task, now: float, attempt: Attempt | None = None
    ) -> PooledEpisode:
        episode = self._ledger.open(bundle, episode_id, job, task, now)
        is_retry = attempt is not None and self._replace_earlier(episode, attempt)
        if len(bundle.waiting) >= MAX_WAITING or bundle.row_bytes > MAX_ROW_BYTES:
            reason = f"the queue is at its limit, with {len(bundle.waiting)} episodes."
            self._ledger.mask(episode, Kind.QUEUE_TIMEOUT, reason)
            return episode
        bundle.unanswered.start(episode, now)
        self._take_spare_or_queue(episode, now)
        if is_retry and episode in bundle.unanswered:  # held back, its seed might be hung up on and lose the place
            self._ledger.admit(episode)
            bundle.idle.start(episode, now)
        self.settle(now)
        return episode

    def restore(
        self,
        bundle: Bundle,
        episode_id: str,
        job: str,
        task: Task,
        placed: tuple[PooledWorker, int] | None,
        now: float,
        attempt: Attempt | None = None,
    ) -> PooledEpisode:
        """Takes back an episode of an earlier run, with the worker and the number of the slot that it had."""
        episode = self._ledger.open(bundle, episode_id, job, task, now)
        if attempt:
            self._replace_earlier(episode, attempt)
        if placed is None:
            bundle.waiting.start(episode, now)
        else:
            self._ledger.charge(self._ledger.occupy(*placed, task, now), episode)
        return episode

    def attend(self, episode: PooledEpisode, now: float) -> None:
        """A caller waits for an episode that has no slot."""
        self._end_turn(episode, now)
        if self._ledger.line_up(episode):
            self.settle(now)

    def resume(self, episodes: Iterable[PooledEpisode], now: float) -> None:
        """Puts restored episodes in line together, so that they are served in their old order."""
        for episode in episodes:
            if self._ledger.line_up(episode):
                episode.bundle.idle.start(episode, now)
        self.settle(now)

    def set_aside(self, episode: PooledEpisode) -> None:
        self._ledger.set_aside(episode)

    def work(self, episode: PooledEpisode, now: float, *, scoring: bool = False) -> None:
        """A call or scoring begins, and the idle clock stops."""
        self._end_turn(episode, now)
        bundle = episode.bundle
        bundle.busy.start(episode, now)
        if scoring and episode.slot:
            episode.slot.state = SlotState.SCORING
            if bundle.limits.in_groups:
                bundle.busy.stop(episode)
                bundle.awaiting_group.start(episode, now)
                self.lend([episode.slot], now)

    def lend(self, slots: Iterable[Slot], now: float) -> None:
        """Their scoring waits for episodes that have no slot yet."""
        for slot in slots:
            assert slot.episode
            slot.worker.bundle.quarantine.discard(slot.episode)  # those may be suspects too
            self._ledger.lend(slot)
        self.settle(now)

    def rest(self, episode: PooledEpisode, now: float) -> None:
        episode.bundle.busy.stop(episode)
        episode.bundle.idle.start(episode, now)

    def scored(self, episode: PooledEpisode, now: float) -> None:
        bundle = episode.bundle
        if episode in bundle.busy:
            seconds = now - bundle.busy.since[episode]
            if bundle.quickest_scoring is None or seconds < bundle.quickest_scoring:
                bundle.quickest_scoring = seconds

    def end(self, episode: PooledEpisode, now: float) -> None:
        self._ledger.end(episode)
        self.settle(now)

    def requeue(self, episode: PooledEpisode, now: float, *, company: int = 0) -> None:
        """The episode gives up its deployment, and waits for another: in its old place, or in quarantine."""
        self._ledger.detach(episode)
        if company:
            episode.bundle.quarantine.line_up(episode, company, now)
        self._ledger.enqueue(episode, now)
        self.settle(now)

    def give_way(self, episode: PooledEpisode, now: float) -> None:
        """The episode gives up its deployment, and is set aside."""
        self._ledger.detach(episode)
        episode.bundle.quarantine.discard(episode)
        episode.queued_at = now
        episode.bundle.waiting.start(episode, now)
        episode.bundle.idle.start(episode, now)

    def acquit(self, episode: PooledEpisode, now: float) -> None:
        """A suspect has done no harm, so the next has its turn."""
        episode.bundle.quarantine.discard(episode)
        self.settle(now)

    def mask_waiting(self, bundle: Bundle, failure: Failure) -> None:
        for episode in list(bundle.waiting.since):
            self._ledger.mask(episode, failure.kind, failure.reason)

    def mask_all(self, bundle: Bundle, failure: Failure) -> None:
        self.mask_waiting(bundle, failure)
        for slot in bundle.slots():
            if slot.episode:
                self._ledger.mask(slot.episode, failure.kind, failure.reason)

    def warm(self, bundle: Bundle, tasks: Iterable[Task], now: float) -> None:
        for task in tasks:
            self.bundles[bundle].wishes.add(Wish(task), now)
        self.settle(now)

    def cool(self, bundle: Bundle) -> None:
        self._expire_warmth(bundle, math.inf)

    # Slots

    def deployed(self, slot: Slot, now: float) -> None:
        if slot.state is SlotState.STARTING:
            self._ledger.stop_deploying(slot)
            slot.worker.breaker.succeeded()
            for episode in slot.worker.bundle.retries.succeeded(slot.task):
                self._ledger.line_up(episode)
            slot.state = SlotState.WARM
            if slot.episode:
                self._ledger.activate(slot.episode, slot, now)
            self.settle(now)

    def deploy_failed(self, slot: Slot, failure: Failure, now: float) -> None:
        self._deploy_failed(slot, failure, slot.worker.bundle.deploying.since[slot], now)

    def refused(self, slot: Slot, now: float) -> None:
        """The source has no room. That is nobody's failure: the episode waits its turn."""
        bundle = slot.worker.bundle
        bundle.family.ceiling.lower(sum(each.held - each.closing for each in bundle.family.versions) - 1, now)
        if episode := slot.episode:
            self._ledger.turn_away(episode, "its source had no room.")
            if company := bundle.quarantine.companies.get(episode):
                bundle.quarantine.line_up(episode, company, now)
            self._ledger.line_up(episode)
        self.discard(slot, now)

    def discard(self, slot: Slot, now: float) -> None:
        """Tears down a slot that has no episode."""
        self._ledger.tear_down(slot)
        self.settle(now)

    def closed(self, slot: Slot, now: float) -> None:
        if slot.state is SlotState.CLOSING:
            self._ledger.release(slot)
            self.settle(now)

    # Time

    def tick(self, now: float) -> None:
        for bundle in self.bundles:  # first, so that nothing below gives a slot to an episode that has gone silent
            limits = bundle.limits
            for episode in bundle.idle.expired(now, limits.idle_timeout):
                if episode.slot:
                    reason = f"no request came within idle-timeout ({limits.idle_timeout:g} s)."
                    self._ledger.mask(episode, Kind.EXPIRED, reason)
                else:
                    bundle.idle.stop(episode)
                    self.set_aside(episode)
        for bundle in self.bundles:
            limits = bundle.limits
            for episode in bundle.waiting.expired(now, limits.queue_timeout):
                reason = f"no slot came free within queue-timeout ({limits.queue_timeout:g} s)"
                self._ledger.mask(episode, Kind.QUEUE_TIMEOUT, f"{reason}; the bundle has {bundle.capacity}.")
            for slot in bundle.deploying.expired(now, limits.deploy_timeout):
                reason = f"the deploy outlasted deploy-timeout ({limits.deploy_timeout:g} s)."
                self._deploy_failed(slot, Failure(Kind.DEPLOY_FAILED, reason), tried_at=now, now=now)
            for episode in bundle.busy.expired(now, limits.call_timeout):
                what = "scoring" if episode.slot and episode.slot.state is SlotState.SCORING else "a tool call"
                reason = f"{what} outlasted call-timeout ({limits.call_timeout:g} s)."
                self._ledger.mask(episode, Kind.CALL_TIMEOUT, reason)
            for episode in bundle.awaiting_group.expired(now, limits.group_timeout):
                reason = f"its group's scoring outlasted queue-timeout plus call-timeout ({limits.group_timeout:g} s)."
                self._ledger.mask(episode, Kind.CALL_TIMEOUT, reason)
            self._expire_warmth(bundle, now)
            bundle.retries.tick(now, limits)
            bundle.family.ceiling.probe(bundle.family.capacity, now)
        self.settle(now)

    def settle(self, now: float) -> None:
        """Hands out every slot that may be handed out."""
        if not self.awaits_count:
            self._serve(now)
            if any(warmth.spares or warmth.wishes for warmth in self.bundles.values()):
                self._balance_warmth(now)
                self._serve(now)  # a spare that gave way while it was starting has made room for another deploy
        for bundle in self.bundles:
            while bundle.unanswered and len(bundle.waiting) - len(bundle.unanswered) < bundle.limits.max_queue:
                episode = bundle.unanswered.oldest()
                self._ledger.admit(episode)
                bundle.idle.start(episode, now)

    def _serve(self, now: float) -> None:
        for bundle in self.bundles:
            if bundle.quarantine.companies:
                self._serve_suspects(bundle, now)
            if bundle.retries.due:
                self._serve_retries(bundle, now)
        while self.held < self.total and self._serve_one(now):
            pass

    def _serve_one(self, now: float) -> bool:
        choices = [
            (bundle.family.held / sum(account.job.share.weight for account in accounts), bundle, accounts, worker)
            for bundle in self.bundles
            if (accounts := bundle.queue.contenders()) and (worker := bundle.place(now))
        ]
        if not choices:
            return False
        _, bundle, accounts, worker = min(choices, key=lambda choice: choice[0])
        if len(bundle.family.versions) > 1:
            places = {version: place for _, version, _, place in choices if version.family is bundle.family}
            bundle, account = _next_in(bundle.family, places)
            accounts = [account]
            worker = places[bundle]
        is_sample = worker.breaker.is_tripped(now, bundle.limits.outage_timeout)
        episode = bundle.queue.take_any(accounts) if is_sample else bundle.queue.take(accounts)
        if failing := bundle.retries.of(episode.task):
            failing.episodes[episode] = None
        else:
            worker.breaker.deploying(now)
            self._deploy(episode, worker, now)
        return True

    def _serve_suspects(self, bundle: Bundle, now: float) -> None:
        quarantine = bundle.quarantine
        quarantine.choose_worker(bundle.workers.values(), now)
        while quarantine.worker and (suspect := quarantine.next_up()) and self._may_have_slot(suspect):
            if bundle.place_among([quarantine.worker]) is None:
                return
            quarantine.take(suspect)
            self._deploy(suspect, quarantine.worker, now)

    def _serve_retries(self, bundle: Bundle, now: float) -> None:
        due = bundle.retries.due
        while due:
            failing = next(iter(due))
            episode = next(iter(failing.episodes))
            witnesses = failing.witnesses(bundle.at_large()) if failing.is_overdue(now, bundle.limits) else []
            worker = bundle.place_among(witnesses or bundle.at_large(), shunned=failing.workers)
            if worker is None or not self._may_have_slot(episode):
                due.move_to_end(failing)
                return
            bundle.retries.probe_with(failing, self._deploy(episode, worker, now))

    def _may_have_slot(self, episode: PooledEpisode) -> bool:
        return self.held < self.total and episode.account.job.has_room

    def _deploy(self, episode: PooledEpisode, worker: PooledWorker, now: float) -> Slot:
        slot = self._ledger.occupy(worker, next(self._ledger.numbers), episode.task, now)
        self._ledger.grant(episode, slot, now)
        self.effects.append(Deploy(slot))
        return slot

    def _balance_warmth(self, now: float) -> None:
        demand = {bundle: sum(account.demand for account in bundle.queue.contenders()) for bundle in self.bundles}
        family_demand = {bundle: sum(demand[each] for each in bundle.family.versions) for bundle in self.bundles}
        for bundle, warmth in self.bundles.items():
            while warmth.spares and family_demand[bundle] > max(0, bundle.free + bundle.closing):
                self._ledger.tear_down(warmth.spares.clock.newest())
        wanted = sum(max(0, min(demand[bundle], bundle.free + bundle.closing)) for bundle in self.bundles)
        for bundle, warmth in self.bundles.items():
            while warmth.spares and wanted > max(0, self.total - self.held + sum(b.closing for b in self.bundles)):
                self._ledger.tear_down(warmth.spares.clock.newest())
            while warmth.wishes and not family_demand[bundle] and self.held + wanted < self.total:
                if (worker := bundle.place(now)) is None:
                    break
                wish = warmth.wishes.clock.oldest()
                warmth.wishes.discard(wish)
                if not bundle.retries.of(wish.task):
                    worker.breaker.deploying(now)
                    slot = self._ledger.occupy(worker, next(self._ledger.numbers), wish.task, now)
                    warmth.spares.add(slot, now)
                    self.effects.append(Deploy(slot))

    def _expire_warmth(self, bundle: Bundle, now: float) -> None:
        warmth = self.bundles[bundle]
        for wish in warmth.wishes.clock.expired(now, bundle.limits.warm_timeout):
            warmth.wishes.discard(wish)
        for slot in warmth.spares.clock.expired(now, bundle.limits.warm_timeout):
            self._ledger.tear_down(slot)

    def _end_turn(self, episode: PooledEpisode, now: float) -> None:
        since = episode.bundle.idle.since.pop(episode, None)
        if since is not None and since < now:  # else the request had waited for its deployment
            episode.account.job.turns.append(now - since)

    # Seeds

    def _replace_earlier(self, episode: PooledEpisode, attempt: Attempt) -> bool:
        """Returns whether an earlier attempt was still open."""
        episode.attempt = attempt
        earlier = self._ledger.attempts.add(episode, attempt)
        for replaced in earlier:
            self._ledger.mask(replaced, Kind.CLOSED, _RETRIED)
            episode.rank = min(episode.rank, replaced.rank)
        return bool(earlier)

    def _take_spare_or_queue(self, episode: PooledEpisode, now: float) -> None:
        warmth = self.bundles[episode.bundle]
        if episode.account.job.has_room and (spare := warmth.spares.take(episode.task)):
            self._ledger.grant(episode, spare, now)
        else:
            warmth.wishes.take(episode.task)  # it is too late to be ahead of this one
            self._ledger.enqueue(episode, now)

    # Failed deploys

    def _deploy_failed(self, slot: Slot, failure: Failure, tried_at: float, now: float) -> None:
        """`tried_at` is the last moment at which the source is known to have been failing."""
        if failure.kind not in _FINAL and slot.worker.bundle.limits.outage_timeout:
            self._try_again(slot, failure, tried_at, now)
        elif slot.episode:
            self._ledger.mask(slot.episode, failure.kind, failure.reason)
        self.discard(slot, now)

    def _try_again(self, slot: Slot, failure: Failure, tried_at: float, now: float) -> None:
        bundle = slot.worker.bundle
        breaker = slot.worker.breaker
        is_oldest = slot is bundle.deploying.oldest()  # else a slow deploy may yet show that the source works
        is_new = bundle.retries.of(slot.task) is None
        failing = bundle.retries.failed(slot, slot.worker, failure, now, bundle.limits)
        if episode := slot.episode:
            self._ledger.turn_away(episode, f"its deploy failed: {failure.reason}")
            bundle.quarantine.discard(episode)
            failing.episodes[episode] = None
        if is_new:
            breaker.failed(tried_at, now, bundle.limits.outage_timeout)
        if is_new and is_oldest and breaker.has_lasted and bundle.is_backing_off(now):
            self.mask_waiting(bundle, Failure(failure.kind, f"deploys keep failing. The last cause: {failure.reason}"))
        elif failing.is_overdue(tried_at, bundle.limits) and not failing.witnesses(bundle.at_large()):
            for waiting in list(failing.episodes):
                self._ledger.mask(waiting, failure.kind, failure.reason)


def _next_in(family: Family, ready: Iterable[Bundle]) -> tuple[Bundle, Account]:
    """Whose turn it is, as if the versions had one queue. `ready` are those with a queue and a worker with room."""
    queues = [(bundle, account) for bundle in ready for account in bundle.queue.contenders()]
    oldest: dict[Job, tuple[Bundle, Account]] = {}
    for bundle, account in sorted(queues, key=lambda queue: queue[1].first_rank()):
        oldest.setdefault(account.job, (bundle, account))
    family.accounts = {job: family.accounts.get(job) or Account(job) for job in oldest}
    for job, whole in family.accounts.items():
        whole.held = sum(each.accounts[job.name].held for each in family.versions if job.name in each.accounts)
    chosen = choose(list(family.accounts.values()))
    chosen.served = True
    return oldest[chosen.job]
