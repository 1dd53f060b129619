import pytest

from broker.episodes import Kind
from tests.core.model.world import ready_world

POISON = 3
"""The task whose call kills its worker."""


def replace_the_worker(world):
    world.kill_worker(world.workers[0])
    world.add_worker()


def test_a_whole_batch_is_replayed_at_once():
    world = ready_world(capacity=4096, replay=True)
    batch = [world.rollout([1, 2], index=number % 4) for number in range(4096)]
    for _ in range(2):
        world.step(*batch)
    replace_the_worker(world)
    world.play(*batch)
    assert ({rollout.masked for rollout in batch}, world.deploys) == ({""}, 2 * 4096)


@pytest.mark.parametrize("attempts", [1, 3])
def test_a_poisonous_episode_is_masked_alone_although_its_neighbours_were_at_work_each_time(attempts):
    world = ready_world(replay=True, replay_attempts=attempts)
    poison = world.rollout([1], index=POISON)
    neighbours = [world.rollout([1, 2]) for _ in range(4)]
    world.step(poison, *neighbours)
    world.step(poison, *neighbours, working=False)

    crashes = 0
    while poison.request:
        [worker] = world.workers
        doing = [worker.deployments[slot] for slot in worker.busy]
        if any(each.index == POISON and each.steps for each in doing):
            replace_the_worker(world)
            crashes += 1
        else:
            for slot in list(worker.busy):
                worker.finish(slot)
        world.settle(working=False)

    world.play(poison, *neighbours)
    assert (poison.masked, crashes) == (Kind.LOST, 1 + attempts)
    assert [rollout.masked for rollout in neighbours] == [""] * 4


def test_an_episode_whose_worker_always_dies_between_its_calls_is_masked_in_the_end():
    world = ready_world(replay=True, replay_attempts=1)
    rollout = world.rollout([1])
    world.step(rollout)
    for _ in range(11):
        world.settle()
        replace_the_worker(world)
    world.play(rollout)
    assert "each of 10 replays" in rollout.verdict.failure.reason
