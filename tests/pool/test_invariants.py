"""Random histories of the pool, checked against what its effects alone say."""

import math
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from broker.episodes import Failure, Kind, Task
from broker.pool.effects import Admit, Deploy, Grant, Mask, TearDown
from broker.pool.limits import Limits
from broker.pool.pool import Pool
from broker.pool.queue import Share
from broker.pool.state import SlotState

CAPS = {"a": math.inf, "b": math.inf, "capped": 2}
picks, tasks = st.integers(0, 50), st.builds(Task, st.just("all"), st.integers(0, 7))


class Histories(RuleBasedStateMachine):
    @initialize(
        capacity=st.integers(1, 4),
        total=st.sampled_from([2, 5, math.inf]),
        max_queue=st.integers(0, 3),
        max_deploys=st.sampled_from([1, 2, None]),
        outage_timeout=st.sampled_from([0, 4, 30]),
        in_groups=st.booleans(),
    )
    def start(self, capacity, total, max_queue, max_deploys, outage_timeout, in_groups):
        self.pool, self.now = Pool(), 0
        self.pool.configure(total, {"a": Share(weight=3), "capped": Share(cap=2)})
        limits = Limits(capacity, 3, max_queue, 60, 20, 10, 30, 40, max_deploys, outage_timeout, in_groups)
        self.bundles = [self.pool.add_bundle(name, limits) for name in "xy"]
        self.episodes, self.aside = [], set()
        self.admits, self.ends, self.grants = Counter(), Counter(), Counter()
        self.deployed, self.closing = {}, {}
        self.lent = set()
        self.workers = 0
        for pick in range(2):
            self.add_worker(pick)

    def choose(self, items, pick):
        items = list(items)
        return items[pick % len(items)] if items else None

    def open(self):
        return [episode for episode in self.episodes if not self.ends[episode]]

    def in_state(self, state):
        return [slot for slot in self.deployed if slot.state is state]

    def carry_out(self):
        while self.pool.effects:
            effect = self.pool.effects.popleft()
            if isinstance(effect, Admit):
                self.admits[effect.episode] += 1
                assert self.admits[effect.episode] == 1
            elif isinstance(effect, Grant):
                self.grants[effect.slot] += 1
                assert self.grants[effect.slot] == 1, "a deployment is never reused"
                is_suspect = effect.episode in effect.episode.bundle.quarantine.companies
                assert self.admits[effect.episode] and (is_suspect or effect.episode not in self.aside)
                self.aside.discard(effect.episode)
                assert effect.slot.task == effect.episode.task
            elif isinstance(effect, Deploy):
                assert effect.slot not in self.deployed
                self.deployed[effect.slot] = None
            elif isinstance(effect, TearDown):
                assert effect.slot in self.deployed and effect.slot not in self.closing
                self.closing[effect.slot] = None
            elif isinstance(effect, Mask):
                self.ends[effect.episode] += 1

    @rule(pick=picks)
    def add_worker(self, pick):
        self.workers += 1
        worker = self.pool.add_worker(self.choose(self.bundles, pick), str(self.workers))
        self.pool.move_worker(worker, f"host{pick % 3}")
        worker.usable = True
        self.pool.settle(self.now)

    @rule(pick=picks, replay=st.booleans(), company=st.sampled_from([0, 0, 1, 2]))
    def lose_worker(self, pick, replay, company):
        if worker := self.choose((w for bundle in self.bundles for w in bundle.workers.values()), pick):
            worker.usable = False
            slots = list(worker.held.values())
            for episode in [slot.episode for slot in slots if slot.episode]:
                if replay:
                    company = company or episode.bundle.quarantine.companies.get(episode, 0)
                    self.pool.requeue(episode, self.now, company=company)
                else:
                    self.end(episode)
            self.pool.remove_worker(worker, self.now)
            self.carry_out()
            for slot in slots:
                del self.deployed[slot], self.closing[slot]

    @rule(pick=picks, job=st.sampled_from(list(CAPS)), task=tasks, copies=st.integers(1, 4))
    def seed(self, pick, job, task, copies):
        for _ in range(copies):
            self.episodes.append(self.pool.seed(self.choose(self.bundles, pick), "id", job, task, self.now))

    @rule(pick=picks, wanted=st.lists(tasks, max_size=3))
    def warm(self, pick, wanted):
        self.pool.warm(self.choose(self.bundles, pick), wanted, self.now)

    @rule(pick=picks, how=st.sampled_from(["deployed"] * 3 + ["failed", "refused"]))
    def deploy_ends(self, pick, how):
        if slot := self.choose(self.in_state(SlotState.STARTING), pick):
            if how == "failed":
                self.pool.deploy_failed(slot, Failure(Kind.DEPLOY_FAILED, ""), self.now)
            else:
                getattr(self.pool, how)(slot, self.now)

    @rule(pick=picks, what=st.sampled_from(["work", "rest", "score"]))
    def play(self, pick, what):
        if slot := self.choose(self.in_state(SlotState.ACTIVE), pick):
            if what == "rest":
                self.pool.rest(slot.episode, self.now)
                self.pool.acquit(slot.episode, self.now)
            else:
                self.pool.work(slot.episode, self.now, scoring=what == "score")
                if what == "score" and slot.worker.bundle.limits.in_groups:
                    self.lent.add(slot)

    @rule(pick=picks)
    def scoring_stalls(self, pick):
        if slot := self.choose(self.in_state(SlotState.SCORING), pick):
            self.lent.add(slot)
            self.pool.lend([slot], self.now)

    @rule(pick=picks, comes=st.booleans())
    def caller_comes_or_goes(self, pick, comes):
        if episode := self.choose((episode for episode in self.open() if not episode.slot), pick):
            if comes:
                self.aside.discard(episode)
                self.pool.attend(episode, self.now)
            else:
                self.aside.add(episode)
                self.pool.set_aside(episode)

    @rule(pick=picks)
    def finish(self, pick):
        if episode := self.choose(self.open(), pick):
            self.end(episode)

    def end(self, episode):
        self.ends[episode] += 1
        self.pool.end(episode, self.now)

    @rule(pick=picks)
    def teardown_ends(self, pick):
        if slot := self.choose(self.closing, pick):
            del self.deployed[slot], self.closing[slot]
            self.pool.closed(slot, self.now)

    @rule(seconds=st.sampled_from([0.3, 2, 11, 35]))
    def time_passes(self, seconds):
        self.now += seconds
        silent = {e for b in self.bundles for e, since in b.idle.since.items() if self.now - since >= 30 and not e.slot}
        self.aside |= silent
        self.pool.tick(self.now)

    @invariant()
    def the_rules_hold(self):
        self.carry_out()
        assert all(count == 1 for count in (+self.ends).values()), "an episode ends once"
        assert all(episode.ended == bool(self.ends[episode]) for episode in self.episodes)
        self.no_limit_is_passed([slot for slot in self.deployed if slot not in self.lent])
        taken = [slot for slot in self.deployed if slot not in self.lent or slot in self.closing]
        assert self.pool.held == len(taken)
        by_job = Counter(slot.account.job.name for slot in taken if slot.account)
        for bundle in self.bundles:
            slots = [slot for slot in taken if slot.worker.bundle is bundle]
            by_worker = Counter(slot.worker for slot in slots)
            deploys = Counter(slot.worker.host for slot in slots if slot.state is SlotState.STARTING)
            most_deploys = bundle.limits.max_deploys or math.inf
            assert max(deploys.values(), default=0) <= most_deploys

            companies = [company for episode, company in bundle.quarantine.companies.items() if episode.slot]
            assert len(companies) <= min(companies, default=0), "a suspect has too much company"

            waiting = [e for e in self.open() if e.bundle is bundle and not e.slot and e not in self.aside]
            waiting = [e for e in waiting if e not in bundle.quarantine.companies and not bundle.retries.of(e.task)]
            if not any(by_job[e.account.job.name] < CAPS[e.account.job.name] for e in waiting):
                continue
            most_slots = min(bundle.limits.capacity, bundle.family.ceiling.slots)
            room = len(slots) < most_slots and len(taken) < self.pool.total
            sound = [w for w in bundle.at_large() if not w.breaker.is_tripped(self.now, bundle.limits.outage_timeout)]
            free = [w for w in sound if by_worker[w] < 3]
            assert not (room and any(deploys[w.host] < most_deploys for w in free)), "a slot idles"
            is_held_back = len(sound) < len(bundle.workers)
            if not (room and free) and not is_held_back and any(slot.state is SlotState.WARM for slot in slots):
                assert self.closing, "a warm episode stands in the way of demand"

    def no_limit_is_passed(self, slots):
        by_job = Counter(slot.account.job.name for slot in slots if slot.account)
        by_bundle = Counter(slot.worker.bundle for slot in slots)
        assert len(slots) <= self.pool.total
        assert all(by_job[job] <= cap for job, cap in CAPS.items())
        assert all(count <= bundle.limits.capacity for bundle, count in by_bundle.items())
        assert max(Counter(slot.worker for slot in slots).values(), default=0) <= 3

    def teardown(self):
        if not hasattr(self, "pool"):
            return
        for _ in range(100):
            self.time_passes(100)
            self.carry_out()
            while self.closing:
                self.teardown_ends(0)
                self.carry_out()
            if not self.deployed and not self.open():
                break
        assert not self.deployed, "everything started is closed"
        assert all(self.ends[episode] == 1 for episode in self.episodes)
        assert not self.pool.held and not any(bundle.accounts or bundle.row_bytes for bundle in self.bundles)


TestHistories = Histories.TestCase
TestHistories.settings = settings(max_examples=200, stateful_step_count=60, derandomize=True, deadline=None)
