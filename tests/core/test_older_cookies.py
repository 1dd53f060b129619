"""A trainer is restored from a checkpoint, and its episode has played on. Each rollout asserts its own true reward."""

import pytest

from broker.episodes import Kind
from broker.play.cookies import PARALLEL_WINDOW
from tests.core.model.world import ready_world


def played(world, amounts, **options):
    rollout = world.rollout(amounts, **options)
    for _ in range(1 + len(amounts)):
        world.step(rollout)
    return rollout


def test_a_new_call_after_a_pause_is_masked_before_it_runs():
    world = ready_world()
    rollout = played(world, [1, 5])
    world.pass_time(PARALLEL_WINDOW + 1)
    rollout.restore(rollout.checkpoints[0], [3])
    world.play(rollout)
    assert (rollout.masked, rollout.outputs[2:]) == (Kind.STALE_COOKIE, [None])


def test_a_new_call_from_two_calls_back_is_masked_before_it_runs():
    world = ready_world()
    rollout = played(world, [1, 5, 2])
    rollout.restore(rollout.checkpoints[0], [3])
    world.play(rollout)
    assert (rollout.masked, rollout.outputs[3:]) == (Kind.STALE_COOKIE, [None])


@pytest.mark.parametrize("checkpoint", [(0, ()), (1, (1,))], ids=["the seed's", "the first call's"])
@pytest.mark.parametrize("then", [[], [3], [3, 4]], ids=["verify", "one call", "two calls"])
@pytest.mark.parametrize("meanwhile", ["nothing", "restart", "verify"])
def test_a_rollout_that_goes_another_way_is_masked(checkpoint, then, meanwhile):
    world = ready_world()
    rollout = played(world, [1, 5])
    if meanwhile == "restart":
        world.restart_broker()
    elif meanwhile == "verify":
        world.play(rollout)
    rollout.restore(checkpoint, then)
    world.play(rollout)
    assert rollout.masked == Kind.STALE_COOKIE


def test_a_rollout_that_goes_the_same_way_again_is_scored():
    world = ready_world()
    rollout = played(world, [1, 5, 2])
    world.pass_time(PARALLEL_WINDOW + 1)
    rollout.restore(rollout.checkpoints[0], [5, 2, 7])
    world.play(rollout)
    assert not rollout.masked
    assert rollout.outputs[1:3] == rollout.outputs[3:5]


def test_parallel_calls_that_share_a_cookie_and_come_one_by_one_are_scored():
    world = ready_world()
    rollout = played(world, [1])
    rollout.plan = [2, 3, 4]
    for _ in range(3):
        rollout.cookie = 1
        world.step(rollout)
    world.play(rollout)
    assert (rollout.masked, rollout.transcript) == ("", [1, 2, 3, 4])
