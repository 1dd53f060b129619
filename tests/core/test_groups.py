"""Verifies that wait for their group do not starve it, and a verifier that is only slow keeps its capacity."""

from collections import Counter

import pytest

from broker.episodes import Kind
from tests.core.model.world import ready_world

GYM_SERVER = "gym+http://server:8000"
GROUP = 16
CALL_TIMEOUT = 600
PATIENCE = CALL_TIMEOUT // 20


def launch(world, count, *, groups=1, **options):
    """Interleaved, and as far as their verifies. A group is the rollouts of one task."""
    rollouts = [world.rollout(index=number % groups, **options) for number in range(count)]
    for _ in ("seed", "verify"):
        world.step(*rollouts, working=False)
    return rollouts


def scoring(world):
    found = [(worker, slot, worker.deployments[slot]) for worker in world.workers for slot in worker.busy]
    return [each for each in found if each[2].doing.HasField("score")]


def serve(world, *, group=None):
    """Until nothing more can happen. Only a whole group of that size is scored, and without one, nothing."""
    while True:
        waiting = scoring(world)
        arrived = Counter(deployment.index for *_, deployment in waiting)
        held_up = {slot for _, slot, deployment in waiting if group is None or arrived[deployment.index] < group}
        ready = [(worker, slot) for worker in world.workers for slot in worker.busy if slot not in held_up]
        if not ready:
            return
        for worker, slot in ready:
            worker.finish(slot)
        world.settle(working=False)


def wait(world, seconds, **how):
    serve(world, **how)
    world.pass_time(seconds)
    world.settle(working=False)
    serve(world, **how)


def masks(rollouts):
    return Counter(each.masked if each.verdict else "open" for each in rollouts)


@pytest.mark.parametrize("capacity", [8, 1])
def test_interleaved_groups_are_all_scored_at_once_by_a_server_that_says_it_verifies_in_groups(capacity):
    world = ready_world(source=GYM_SERVER, in_groups=True, workers=2, capacity=capacity)
    rollouts = launch(world, 4 * GROUP, groups=4)
    serve(world, group=GROUP)
    assert (masks(rollouts), world.core.pool.held) == ({"": 4 * GROUP}, 0)


def test_episodes_that_are_not_being_scored_keep_to_the_capacity():
    world = ready_world(source=GYM_SERVER, in_groups=True, capacity=8)
    launch(world, 10)
    world.step(*(world.rollout() for _ in range(100)), working=False)
    serve(world)
    assert (len(scoring(world)), len(world.workers[0].deployments)) == (10, 18)


def test_a_wait_for_the_group_outlasts_the_call_timeout_and_still_ends():
    world = ready_world(source=GYM_SERVER, in_groups=True, capacity=8, queue_timeout=1000)
    rollouts = launch(world, GROUP - 1)
    wait(world, CALL_TIMEOUT + 999, group=GROUP)
    assert masks(rollouts) == {"open": GROUP - 1}
    wait(world, 1, group=GROUP)
    assert (masks(rollouts), world.core.pool.held) == ({Kind.CALL_TIMEOUT: GROUP - 1}, 0)


@pytest.mark.parametrize("fault", ["the broker restarts", "the worker is killed twice"])
def test_a_group_that_is_half_in_is_still_scored_after_a_fault(fault):
    world = ready_world(source=GYM_SERVER, in_groups=True, capacity=4, replay=True)
    rollouts = launch(world, GROUP - 1)
    serve(world, group=GROUP)
    for _ in range(2):
        if fault == "the broker restarts":
            world.restart_broker()
        else:
            world.kill_worker(world.workers[0])
            world.add_worker()
        world.settle(working=False)
        serve(world, group=GROUP)
    rollouts += launch(world, 1)
    serve(world, group=GROUP)
    assert (masks(rollouts), world.core.pool.held) == ({"": GROUP}, 0)


def test_a_server_that_does_not_say_so_gets_the_rest_of_the_group_after_a_wait_and_a_warning(caplog):
    world = ready_world(source=GYM_SERVER, capacity=8)
    rollouts = launch(world, GROUP)
    wait(world, PATIENCE - 1, group=GROUP)
    assert len(scoring(world)) == 8
    wait(world, 1, group=GROUP)
    assert (masks(rollouts), world.core.pool.held) == ({"": GROUP}, 0)
    assert "raise --capacity" in caplog.text


def test_a_verifier_that_has_shown_itself_slow_keeps_its_capacity():
    world = ready_world(source=GYM_SERVER, capacity=8)
    launch(world, 1)
    wait(world, 2 * PATIENCE)
    world.settle()
    launch(world, 100)
    wait(world, 3 * PATIENCE)
    assert len(scoring(world)) == 8


def test_no_slot_is_lent_while_one_of_its_job_is_still_in_play():
    world = ready_world(source=GYM_SERVER, capacity=8)
    world.step(world.rollout())
    launch(world, 100)
    wait(world, 2 * PATIENCE)
    assert len(scoring(world)) == 7


def test_no_other_kind_of_source_lends_a_slot():
    world = ready_world(capacity=8)
    launch(world, 100)
    wait(world, CALL_TIMEOUT - 1)
    assert len(scoring(world)) == 8


def test_a_server_that_hangs_still_masks_at_the_call_timeout():
    world = ready_world(source=GYM_SERVER, capacity=8)
    rollouts = launch(world, GROUP)
    wait(world, PATIENCE)
    wait(world, CALL_TIMEOUT)
    assert (masks(rollouts), world.core.pool.held) == ({Kind.CALL_TIMEOUT: GROUP}, 0)
