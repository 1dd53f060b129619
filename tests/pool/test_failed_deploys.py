"""Outages, broken tasks and bad hosts, played against the pool in steps of a tenth of a second."""

import random
from collections import Counter

import pytest

from broker.episodes import Failure, Kind
from broker.pool.effects import Deploy, Mask, TearDown
from tests.pool.rig import Rig

OUTAGE_TIMEOUT = 30
STEP = 0.1


class Run(Rig):
    """Deploys fail where `fails(slot)` says so. The others take `deploy` seconds, and their episodes `play` more."""

    def __init__(self, fails, *, slots=32, workers=1, deploy=0.5, play=1, failing=0, **limits):
        super().__init__(slots, **{"outage_timeout": OUTAGE_TIMEOUT, "idle_timeout": 1000, **limits})
        for number in range(1, workers):
            self.pool.add_worker(self.bundle, f"worker-{number}").usable = True
        self.fails = fails
        self.seconds = {"deploy": deploy, "play": play, "fail": failing}
        self.agenda = []
        self.episodes = []
        self.masks = {}
        self.ended_at = {}
        self.tries = Counter()

    def launch(self, tasks, copies=1):
        self.episodes += [self.seed(index=index) for index in tasks for _ in range(copies)]
        return self

    def run(self, seconds=2000):
        end = self.now + seconds
        while self.now < end and len(self.ended_at) < len(self.episodes):
            self._carry_out()
            self.wait(STEP)
            due = [each for each in self.agenda if each[0] <= self.now]
            self.agenda = [each for each in self.agenda if each[0] > self.now]
            for _, what, slot in due:
                self._happen(what, slot)
        return self

    def masked_tasks(self):
        return Counter(episode.task.index for episode in self.masks)

    def _carry_out(self):
        while self.pool.effects:
            match self.pool.effects.popleft():
                case Deploy(slot):
                    self.tries[slot.task.index] += 1
                    self._plan("fail" if self.fails(slot) else "deploy", slot)
                case TearDown(slot):
                    self.pool.closed(slot, self.now)
                case Mask(episode, failure):
                    self.masks[episode] = failure
                    self.ended_at[episode] = self.now

    def _plan(self, what, slot):
        self.agenda.append((self.now + self.seconds[what], what, slot))

    def _happen(self, what, slot):
        if slot.episode is None:
            return
        if what == "fail":
            self.pool.deploy_failed(slot, Failure(Kind.DEPLOY_FAILED, "no image"), self.now)
        elif what == "deploy":
            self.pool.deployed(slot, self.now)
            self._plan("play", slot)
        else:
            self.ended_at[slot.episode] = self.now
            self.pool.end(slot.episode, self.now)


def outage(start, seconds, **options):
    run = Run(lambda _: start <= run.now < start + seconds, **options)
    return run


@pytest.mark.parametrize("seconds", [0.3, 5, 29.5])
@pytest.mark.parametrize(("tasks", "copies"), [(1, 1), (4, 64), (256, 16), (4096, 1)])
@pytest.mark.parametrize("options", [{}, {"workers": 3, "failing": 4}], ids=["one worker", "three, and slow failures"])
def test_an_outage_under_the_timeout_masks_nothing(seconds, tasks, copies, options):
    run = outage(0, seconds, **options).launch(range(tasks), copies).run()
    assert (len(run.ended_at), run.masks) == (tasks * copies, {})


def test_the_queue_waits_out_an_outage_and_does_not_hammer_the_source():
    run = outage(0, 20).launch(range(256), 16).run(20)
    assert run.tries.total() < 400
    run.run(2)
    assert run.bundle.held == 32


@pytest.mark.parametrize(("tasks", "copies"), [(1, 1), (4, 64), (20, 16), (256, 16), (4096, 1)])
@pytest.mark.parametrize("workers", [1, 3])
def test_a_longer_outage_fails_fast_with_its_cause_and_the_bundle_recovers(tasks, copies, workers):
    run = outage(0, 100, workers=workers).launch(range(tasks), copies).run()
    assert len(run.masks) == tasks * copies
    assert OUTAGE_TIMEOUT <= min(run.ended_at.values()) <= max(run.ended_at.values()) < 2 * OUTAGE_TIMEOUT + 5
    assert all("no image" in failure.reason for failure in run.masks.values())

    run.wait(100 - run.now)
    assert len(run.launch(range(tasks), 1).run().masks) == tasks * copies


def test_seeds_that_come_during_a_long_outage_do_not_wait_for_the_timeout_again():
    run = outage(0, 1000).launch(range(256), 16).run()
    began = run.now
    run.launch(range(1000, 1256), 16).run()
    assert len(run.masks) == 2 * 4096 and run.now - began < 3


def test_two_short_outages_do_not_add_up():
    run = Run(lambda _: run.now % 100 < 20, play=60)
    run.launch(range(64), 4).run()
    assert (len(run.ended_at), run.masks) == (256, {})


@pytest.mark.parametrize(
    "broken",
    [{1, 4, 6}, set(range(0, 256, 2)), set(range(200)), {*range(60), *range(196, 256)}],
    ids=["three", "every other", "the head of the queue", "its head and its tail"],
)
@pytest.mark.parametrize("deploy", [0.5, 45])
def test_broken_tasks_are_masked_by_themselves(broken, deploy):
    run = Run(lambda slot: slot.task.index in broken, deploy=deploy, queue_timeout=10_000, idle_timeout=10_000)
    run.launch(range(256), 4).run(10_000)
    assert (len(run.ended_at), run.masked_tasks()) == (1024, dict.fromkeys(broken, 4))


def test_a_broken_task_is_tried_a_bounded_number_of_times_and_takes_one_slot_at_a_time():
    def last_healthy_end(broken):
        run = Run(lambda slot: slot.task.index in broken, failing=2).launch(range(64), 16).run()
        assert all(run.tries[index] <= 16 + 12 for index in broken)
        return max(at for episode, at in run.ended_at.items() if episode not in run.masks)

    assert last_healthy_end({3, 5}) < 1.05 * last_healthy_end(set())


def test_a_source_that_fails_one_deploy_in_five_masks_nothing():
    chance = random.Random(1)
    run = Run(lambda _: chance.random() < 0.2, play=5).launch(range(1024)).run()
    assert (len(run.ended_at), run.masks) == (1024, {})


@pytest.mark.parametrize("play", [1, 100])
def test_workers_on_which_every_deploy_fails_cost_no_rollout(play):
    run = Run(lambda slot: slot.worker.id != "main", workers=4, slots=16, play=play).launch(range(32), 4).run()
    assert (len(run.ended_at), run.masks) == (128, {})


def test_a_deploy_that_hangs_is_tried_once_more():
    run = Run(lambda _: False, deploy=10_000, deploy_timeout=600).launch([0]).run()
    [failure] = run.masks.values()
    assert "deploy-timeout" in failure.reason and run.tries[0] == 2


@pytest.mark.parametrize(
    ("kind", "outage_timeout"), [(Kind.BAD_ROW, 30), (Kind.TOO_LARGE, 30), (Kind.DEPLOY_FAILED, 0)]
)
def test_a_failure_that_is_not_tried_again_is_masked_at_once(kind, outage_timeout):
    rig = Rig(outage_timeout=outage_timeout)
    episode = rig.seed()
    rig.pool.deploy_failed(episode.slot, Failure(kind, "no"), rig.now)
    assert rig.take(Mask) == [Mask(episode, Failure(kind, "no"))]
