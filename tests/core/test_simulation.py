"""Random histories of the whole broker: the pool and the plays, among model trainers, workers and a journal.

Rules bring the faults. Between them the world moves by single frames, commits and finished calls, in a random order.
The models assert as they go that a call runs at most once, that an unmasked reward is the true one for the version that
it names, that no request is answered twice, and that no verdict leaves before it is in the journal. The workers that
the broker knows never hold more than the capacity. At the end, every request has been answered, every deploy torn down,
and every earlier version is gone.
"""

import random
import sys

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from broker.core.loop import EffectLoop
from broker.episodes import GYM_RESEND_PAUSE, Kind
from broker.play.calls import CallLog
from broker.play.effects import Write
from broker.wire import broker_pb2 as pb
from tests.core.model.trainer import GYM, NO_COOKIE, SEED_COOKIE, Rollout
from tests.core.model.world import World

SEEDED = settings(max_examples=250, stateful_step_count=40, derandomize=True, deadline=None, database=None)
TIMEOUTS = {"queue_timeout": 900, "deploy_timeout": 200, "call_timeout": 100, "idle_timeout": 300}
TIMED_OUT = {Kind.QUEUE_TIMEOUT, Kind.DEPLOY_FAILED, Kind.CALL_TIMEOUT, Kind.EXPIRED, Kind.LOST}

picks = st.integers(0, 1000)
plans = st.lists(st.sampled_from([1, 1, 2]), max_size=4)


def choose(items, pick):
    items = list(items)
    return items[pick % len(items)] if items else None


class Histories(RuleBasedStateMachine):
    @initialize(
        capacity=st.integers(1, 5),
        replay=st.booleans(),
        replay_attempts=st.sampled_from([1, 3]),
        max_queue=st.sampled_from([0, 2, 100]),
        max_held=st.sampled_from([0, 2]),
        outage_timeout=st.sampled_from([0, 30]),
        seed=picks,
    )
    def start(self, seed, max_held, **options):
        self.world = World(workers=0, **options, **TIMEOUTS)
        self.chance = random.Random(seed)
        self.capacity = options["capacity"]
        self.replay = options["replay"]
        self.max_held = max_held
        self.rollouts = []
        self.excuses = set()
        """The kinds of mask that the faults so far can explain."""
        self.written_off = set()
        """Slots that a worker held while the broker had given it up, or knew nothing of it."""
        for _ in range(2):
            self.world.add_worker(follows=True)
            self.world.add_facade(max_held)
        self.seed(0, [1, 1, 2], GYM, 3)

    def unfinished(self):
        return [each for each in self.rollouts if not each.verdict]

    def add(self, pick, plan, **options):
        rollout = Rollout(self.world, choose(self.world.facades, pick), plan, index=pick % 4, **options)
        self.rollouts.append(rollout)

    # Trainers

    @rule(pick=picks, plan=plans, style=st.sampled_from([GYM, GYM, SEED_COOKIE, NO_COOKIE]), copies=st.integers(1, 3))
    def seed(self, pick, plan, style, copies):
        for _ in range(copies):
            self.add(pick, plan, style=style, job="ab"[pick % 2])

    @rule(pick=picks, plan=plans, sibling=st.integers(0, 1), number=st.integers(0, 2))
    def attempt(self, pick, plan, sibling, number):
        self.add(pick, plan, attempt=pb.Attempt(group="group", sibling=sibling, number=number))

    @rule(pick=picks, calls=st.integers(0, 1), style=st.sampled_from([GYM, SEED_COOKIE]))
    def seed_a_model_that_closes_its_episode(self, pick, calls, style):
        self.add(pick, [1] * calls, style=style)
        self.rollouts[-1].model_closes = True

    @rule(pick=picks)
    def score_anew(self, pick):
        scored = (each for each in self.rollouts if each.verdict and not each.masked)
        if self.replay and (rollout := choose(scored, pick)):
            self.rollouts.append(rollout.recorded())

    @rule()
    def launch_a_batch_and_die(self):
        for _ in range(20):
            Rollout(self.world, self.world.facades[0], style=NO_COOKIE).step()

    @rule(pick=picks, calls=st.integers(0, 2))
    def a_job_plays_a_little_and_dies(self, pick, calls):
        facade = self.world.add_facade(job="ac"[pick % 2])
        rollouts = [Rollout(self.world, facade, [1, 1, 1], job="ac"[pick % 2]) for _ in range(4)]
        for _ in range(1 + calls):
            self.world.step(*(each for each in rollouts if not each.request))
        self.world.end(facade)

    @rule(pick=picks, whole_job=st.booleans())
    def cancel(self, pick, whole_job):
        if rollout := choose((each for each in self.unfinished() if each.seeded), pick):
            what = {"job": rollout.seed.job} if whole_job else {"episode": rollout.id}
            self.world.event(self.world.core.cancel, pb.CancelRequest(**what))
            self.excuses.add(Kind.CLOSED)

    @rule(pick=picks)
    def close(self, pick):
        if rollout := choose((each for each in self.unfinished() if each.seeded), pick):
            rollout.close()

    @rule(pick=picks, plan=plans)
    def restore_from_a_checkpoint(self, pick, plan):
        self.world.settle(working=False)  # which takes longer than any frame is in flight
        idle = (each for each in self.rollouts if each.style is not NO_COOKIE and each.seeded and not each.request)
        if (rollout := choose(idle, pick)) and not rollout.model_closes:
            rollout.restore(choose(rollout.checkpoints, pick // 5), plan)

    @rule(pick=picks)
    def warm(self, pick):
        if self.world.core.bundles["main"].index:
            self.world.event(
                self.world.core.warm, pb.WarmRequest(tasks=[{"split": "all", "index": pick % 4}], copies=2)
            )

    # Links

    @rule(pick=picks, after_reply=st.booleans())
    def drop_an_http_connection(self, pick, after_reply):
        rollout = choose((each for each in self.unfinished() if each.style is GYM and each.request), pick)
        if rollout and after_reply:
            rollout.lose_reply = True
        elif rollout:
            wire = rollout.facade.wire
            has_arrived = wire in self.world.wires and not any(each.up for each in self.world.wires)
            rollout.lose_connection()
            # A resend that overtakes its call, or the news of a first call's drop, may run twice, and is then masked.
            if rollout.cookie and has_arrived:
                rollout.facade = choose(self.world.facades, pick // 7)

    @rule(pick=picks, arriving=st.integers(0, 3))
    def break_a_stream(self, pick, arriving):
        self.world.disconnect(choose([*self.world.workers, *self.world.facades], pick), arriving)

    @rule(pick=picks)
    def repeat_a_report(self, pick):
        worker = choose(self.world.workers, pick)
        if worker and worker.reported:
            worker.report(choose(worker.reported, pick // 3))

    # Processes

    @rule(pick=picks, trouble=st.sampled_from(["full", Kind.LOST, Kind.ENVIRONMENT_ERROR]))
    def an_environment_fails(self, pick, trouble):
        if busy := choose(((worker, slot) for worker in self.world.workers for slot in worker.busy), pick):
            busy[0].finish(busy[1], trouble)
            self.excuses |= {trouble, Kind.DEPLOY_FAILED}

    @rule(pick=picks, seen=st.booleans())
    def replace_a_worker(self, pick, seen):
        if worker := choose(self.world.workers, pick):
            (self.world.kill_worker if seen else self.world.end)(worker)
            self.excuses.add(Kind.LOST)
        self.world.add_worker(follows=True)

    @rule(pick=picks)
    def replace_a_facade(self, pick):
        old = choose(self.world.facades, pick)
        self.world.end(old)
        new = self.world.add_facade(self.max_held)
        self.world.now += GYM_RESEND_PAUSE
        for rollout in [each for each in self.rollouts if each.facade is old]:
            if rollout.request and rollout.style is not GYM:
                self.rollouts.remove(rollout)  # it does not resend, so it has failed
            rollout.facade = new
            rollout.request = None

    @rule(written=st.integers(0, 3))
    def restart_the_broker(self, written):
        self.world.journal.commit(written)
        self.world.restart_broker()
        self.excuses.add(Kind.UNCERTAIN_CALL)  # a stale resend finds that its output went with the last run

    @rule(edition=st.integers(0, 2), refused=st.booleans())
    def reload(self, edition, refused):
        world = self.world
        if world.version(edition=edition) == world.core.bundles["main"].version:
            return
        trial = world.try_out(edition)
        world.pass_time(0.05)
        self.the_world_moves_on()
        if refused:
            world.event(world.core.reject, [trial])
        else:
            world.reload(edition)

    @rule(seconds=st.sampled_from([0.3, 0.3, 2, 35, 70, 110, 310, 1000]))
    def time_passes(self, seconds):
        self.world.pass_time(seconds)
        if seconds > 2:
            self.excuses |= TIMED_OUT

    @invariant()
    def the_world_moves_on(self):
        self.check_capacity()
        for _ in range(self.chance.choice([0, 2, 8, 30])):
            moves = self.world.moves() + [each.step for each in self.unfinished() if not each.request]
            if moves:
                self.chance.choice(moves)()
                self.check_capacity()
        for rollout in self.rollouts:
            assert not (rollout.verdict and rollout.masked) or self.is_excused(rollout), rollout.verdict

    def check_capacity(self):
        known = {name for version in self.world.core.versions for name in version.members}
        held = {slot: worker.name for worker in self.world.workers for slot in worker.deployments}
        self.written_off |= {slot for slot, name in held.items() if name not in known}
        assert max(self.world.core.pool.held, len(held.keys() - self.written_off)) <= self.capacity, "over capacity"

    def is_excused(self, rollout):
        own = {Kind.STALE_COOKIE, Kind.UNCERTAIN_CALL, Kind.DIVERGED} if rollout.was_restored else set()
        if rollout.recorded_under and rollout.recorded_under.version != rollout.verdict.version:
            own.add(Kind.DIVERGED)  # each edition's tool answers differently
        if rollout.was_closed or rollout.seed.HasField("attempt"):
            own.add(Kind.CLOSED)
        return rollout.masked in self.excuses | own

    def teardown(self):
        world = getattr(self, "world", None)
        if world is None or sys.exception():
            return
        world.add_worker(follows=True)
        for _ in range(1000):
            world.settle()
            world.step(*(each for each in self.unfinished() if not each.request))
            if not (self.unfinished() or world.core.open_episodes or world.core.pool.held):
                break
            world.pass_time(200)
        assert not world.core.bundles["main"].pooled.closing, "a deploy was not torn down"
        assert not self.unfinished() and not any(each.pending for each in world.facades), "a request got no answer"
        assert not world.core.pool.held, "a deploy was not torn down"
        assert not any(worker.deployments for worker in world.workers), "a deploy was not torn down"
        assert not world.core.open_episodes
        world.pass_time(0)
        assert len(world.core.versions) == 1, "an earlier version was kept"


def test_no_history_breaks_a_rule():
    run_state_machine_as_test(Histories, settings=SEEDED)


# The simulation must be able to fail. Each of these puts a fault into the broker.


def run_a_resend_again(patch):
    patch.setattr(CallLog, "original_of", lambda *_, **__: None)


def forget_teardowns_that_a_worker_missed(patch):
    connect = EffectLoop.connect_worker

    def connect_worker(loop, worker, connection):
        loop._tear_down = lambda slot: None
        connect(loop, worker, connection)
        del loop._tear_down

    patch.setattr(EffectLoop, "connect_worker", connect_worker)


def reply_before_the_verdict_is_safe(patch):
    def write(entry, binding=False, texts=None):
        return Write(entry, binding and not entry.HasField("ended"), texts)

    patch.setattr("broker.play.play.Write", write)


def carry_out_effects_from_within_an_ending(patch):
    close = EffectLoop._close
    patch.setattr(EffectLoop, "_close", lambda loop, episode: close(loop, episode) or loop._run())


@pytest.mark.parametrize(
    ("sabotage", "finding"),
    [
        (run_a_resend_again, "a call ran twice"),
        (forget_teardowns_that_a_worker_missed, "a deploy was not torn down"),
        (reply_before_the_verdict_is_safe, "a verdict left before its journal entry"),
        (carry_out_effects_from_within_an_ending, "the stack grows"),
    ],
)
def test_the_simulation_finds_a_fault_that_is_put_in(monkeypatch, sabotage, finding):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=finding):
        run_state_machine_as_test(
            Histories, settings=settings(SEEDED, phases=[Phase.generate], report_multiple_bugs=False)
        )
