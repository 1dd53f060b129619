"""A trainer seeds a group again without ending the episodes of its last try."""

import pytest

from broker.episodes import Kind
from broker.wire import broker_pb2 as pb
from tests.core.model.world import ready_world


def group(world, name, number, siblings=range(4), **options):
    stamps = [pb.Attempt(group=name, sibling=sibling, number=number) for sibling in siblings]
    rollouts = [world.rollout([1, 2], attempt=stamp, **options) for stamp in stamps]
    world.step(*rollouts)
    return rollouts


def kinds(world, rollouts):
    world.play(*rollouts)
    return [rollout.masked for rollout in rollouts]


@pytest.mark.parametrize("max_queue", [0, 100])
def test_with_every_slot_held_a_retry_runs_at_once_and_ahead_of_the_queue(max_queue):
    world = ready_world(capacity=8, max_queue=max_queue)
    first = group(world, "a", 0)
    neighbours = group(world, "b", 0)
    queued = group(world, "c", 0)
    world.step(*first, *neighbours)

    retry = group(world, "a", 1)
    world.step(*retry)
    assert [rollout.outputs for rollout in retry] == [["1.0"]] * 4

    assert kinds(world, first) == [Kind.CLOSED] * 4
    assert kinds(world, [*retry, *neighbours, *queued]) == [""] * 12


def test_a_retry_of_some_siblings_leaves_the_others_and_other_jobs_alone():
    world = ready_world(capacity=8)
    first = group(world, "a", 0)
    namesake = group(world, "a", 0, job="another")
    retry = group(world, "a", 1, siblings=[1, 3])
    assert kinds(world, first) == ["", Kind.CLOSED, "", Kind.CLOSED]
    assert kinds(world, [*retry, *namesake]) == [""] * 6


@pytest.mark.parametrize("retry_has_ended", [False, True])
def test_a_trainer_that_is_restored_from_before_a_retry_plays_the_earlier_attempt(retry_has_ended):
    world = ready_world(capacity=8)
    retry = group(world, "a", 2)
    if retry_has_ended:
        world.play(*retry)
    assert kinds(world, group(world, "a", 0)) == [""] * 4
    assert kinds(world, retry) == [""] * 4


def test_a_restored_trainers_own_retry_ends_its_earlier_attempt():
    world = ready_world(capacity=8)
    world.play(*group(world, "a", 2))
    restored = group(world, "a", 0)
    assert kinds(world, group(world, "a", 1)) == [""] * 4
    assert kinds(world, restored) == [Kind.CLOSED] * 4


def test_a_resent_seed_of_the_same_attempt_ends_nothing():
    world = ready_world(capacity=8)
    assert kinds(world, group(world, "a", 1) + group(world, "a", 1)) == [""] * 8


def test_a_retry_finds_the_earlier_attempt_after_a_restart():
    world = ready_world(capacity=4)
    first = group(world, "a", 0)
    world.restart_broker()
    assert kinds(world, group(world, "a", 1)) == [""] * 4
    assert kinds(world, first) == [Kind.CLOSED] * 4


def test_a_whole_batch_is_retried_at_once():
    world = ready_world(capacity=256, max_queue=4096)
    first = group(world, "a", 0, siblings=range(4096))
    retry = group(world, "a", 1, siblings=range(4096))
    assert set(kinds(world, retry)) == {""}
    assert set(kinds(world, first)) == {Kind.CLOSED}
    assert world.deploys == 256 + 4096
