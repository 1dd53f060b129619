"""Verifies that are not about one open episode: after a model's close or its own verify, and with no seed at all."""

import json

import pytest

from broker.episodes import FORFEITED, RECEIPT, Kind
from broker.wire import broker_pb2 as pb
from tests.core.model.worker import reward_for
from tests.core.model.world import ready_world

ATTEMPT = pb.Attempt(group="group")


def played(world, amounts, **options):
    rollout = world.rollout(amounts, **options)
    for _ in range(1 + len(amounts)):
        world.step(rollout)
    return rollout


def verdict_of(world, episode, **verify):
    replies = []
    world.facades[0].ask(pb.Request(episode=episode, verify=pb.Verify(**verify)), replies.append)
    world.settle()
    return replies[0].verdict


def closed_by_its_model(world):
    rollout = world.rollout(index=3)
    rollout.model_closes = True
    world.step(rollout)
    world.step(rollout)
    return rollout


@pytest.mark.parametrize("restart", [False, True])
def test_after_a_models_close_before_any_call_one_new_episode_is_scored_for_every_verify(restart):
    world = ready_world()
    rollout = closed_by_its_model(world)
    assert (world.core.pool.held, world.core.open_episodes) == (0, 0)
    for _ in range(2):
        if restart:
            world.restart_broker()
        rollout.verdict = None
        world.play(rollout)
        assert (rollout.masked, rollout.verdict.reward, world.deploys) == ("", reward_for(3, []), 2)


def test_a_models_close_does_not_mask_a_verify_that_waits_for_a_slot():
    world = ready_world(capacity=1)
    ahead, rollout = played(world, []), played(world, [])
    world.step(rollout)
    world.facades[0].ask(pb.Request(episode=rollout.id, close=pb.Failure(), by_model=True))
    world.settle()
    world.play(ahead)
    assert (rollout.masked, rollout.verdict.reward) == ("", reward_for(0, []))


@pytest.mark.parametrize("closes", [False, True])
def test_a_model_that_was_scored_forfeits_and_its_later_episode_is_closed(closes):
    world = ready_world()
    first = closed_by_its_model(world) if closes else played(world, [1])
    world.play(first)
    later = played(world, [5])
    verdict = verdict_of(world, later.id, seen=1, receipt=pb.Receipt(episode=first.id, is_verdict=True))
    assert first.verdict.reward > 0
    assert verdict == pb.Verdict(extra=FORFEITED, version=first.verdict.version)
    assert (world.journal.verdict(later.id).failure.kind, world.core.pool.held) == (Kind.CLOSED, 0)


def test_a_model_that_was_refused_forfeits_but_a_lost_worker_is_still_a_mask():
    world = ready_world()
    verdicts = []
    for is_lost in (False, True):
        rollout = played(world, [1])
        if is_lost:
            world.kill_worker(world.workers[0])
        verdicts.append(verdict_of(world, rollout.id, seen=1, receipt=pb.Receipt(episode=rollout.id)))
    outcomes = [(each.reward, each.extra, each.failure.kind) for each in verdicts]
    assert outcomes == [
        (0, FORFEITED, ""),
        (0, b"", Kind.LOST),
    ]


def test_a_recorded_rollout_is_played_only_up_to_its_models_verify_and_forfeits_again():
    world = ready_world(replay=True)
    rollout = played(world, [1])
    calls = [
        pb.WrittenCall(tool="add", arguments=b"1", output=rollout.outputs[0]),
        pb.WrittenCall(tool="verify", arguments=b"{}", output=json.dumps({RECEIPT: "0" * 32, "mask_sample": False})),
        pb.WrittenCall(tool="add", arguments=b"1", output="what no episode would answer"),
    ]
    seed = pb.Seed(task=rollout.seed.task, implied=True)
    for _ in range(2):
        verdict = verdict_of(world, "a-recorded-rollout", seed=seed, transcript=pb.Transcript(calls=calls))
        assert (verdict.reward, verdict.extra, verdict.failure.kind, world.deploys) == (0, FORFEITED, "", 2)


def test_a_recorded_rollout_ends_no_attempt_that_is_being_played():
    world = ready_world(replay=True)
    live = played(world, [1], attempt=ATTEMPT)
    again = live.recorded()
    again.seed.attempt.CopyFrom(pb.Attempt(group=ATTEMPT.group, number=1))
    world.play(again, live)
    assert (again.masked, live.masked) == ("", "")


def test_recorded_rollouts_that_are_held_back_wait_for_longer_than_a_silent_one_may():
    world = ready_world(replay=True, capacity=1, max_queue=1, idle_timeout=10)
    rollout = played(world, [1])
    world.play(rollout)
    crowd = [rollout.recorded() for _ in range(4)]
    world.step(*crowd, working=False)
    for _ in range(20):
        world.pass_time(6)
        for slot in list(world.workers[0].busy):
            world.workers[0].finish(slot)
        world.settle(working=False)
    assert [each.verdict and each.verdict.reward for each in crowd] == [rollout.verdict.reward] * 4
