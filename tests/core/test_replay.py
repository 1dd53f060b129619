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


class Crashes:
    """Plays rollouts among workers that die as soon as a slot of theirs is `deadly`, and that a launcher replaces."""

    def __init__(self, world, deadly, *, launcher=True):
        self.world = world
        self.deadly = deadly
        self.launcher = launcher
        self.count = 0
        self.rounds = 0
        self.pooled = world.core.bundles["main"].pooled

    def play(self, rollouts, until=None):
        world = self.world
        while not all(each.verdict for each in until or rollouts):
            self.rounds += 1
            assert self.rounds < 3000, "a rollout hangs"
            for worker in list(world.workers):
                if any(self.deadly(deployment) for deployment in worker.deployments.values()):
                    world.kill_worker(worker)
                    self.count += 1
                else:
                    for slot in list(worker.busy):
                        worker.finish(slot)
            while len(world.workers) < 1 + (self.launcher and bool(self.pooled.quarantine.companies)):
                world.add_worker()
            world.step(*(each for each in rollouts if not (each.verdict or each.request)), working=False)
            world.pass_time(0.1)


def in_a_call(deployment):
    return deployment.index == POISON and len(deployment.steps) == 2


def in_the_deploy(deployment):
    return deployment.index == POISON


def in_scoring(deployment):
    return deployment.index == POISON and bool(deployment.doing and deployment.doing.HasField("score"))


def batch_with_poison(world, size, every):
    indexes = [POISON if number % every == 5 else number % 3 for number in range(size)]
    return [world.rollout([1, 2, 1, 2][: 2 + number % 3], index=index) for number, index in enumerate(indexes)]


@pytest.mark.parametrize("deadly", [in_a_call, in_the_deploy, in_scoring])
@pytest.mark.parametrize("attempts", [1, 3])
@pytest.mark.parametrize("launcher", [True, False], ids=["a worker is added", "one worker"])
def test_episodes_that_kill_workers_are_masked_alone(deadly, attempts, launcher):
    world = ready_world(replay=True, replay_attempts=attempts, capacity=32)
    batch = batch_with_poison(world, 128, every=32)
    crashes = Crashes(world, deadly, launcher=launcher)
    crashes.play(batch)
    assert [each.masked for each in batch] == [Kind.LOST if each.index == POISON else "" for each in batch]
    assert crashes.count <= 4 * 6


def test_the_rest_of_the_pool_keeps_its_pace():
    def rounds_for_the_healthy(deadly):
        world = ready_world(replay=True, capacity=32)
        batch = batch_with_poison(world, 512, every=128)
        crashes = Crashes(world, deadly)
        crashes.play(batch, until=[each for each in batch if each.index != POISON])
        return crashes.rounds

    assert rounds_for_the_healthy(in_a_call) < 1.4 * rounds_for_the_healthy(lambda _: False)


def test_an_episode_that_kills_its_worker_between_calls_costs_no_neighbour():
    world = ready_world(replay=True, replay_attempts=1, capacity=32)
    poison = world.rollout([1], index=POISON)
    neighbours = [world.rollout([1] * 30) for _ in range(8)]
    crashes = Crashes(world, lambda each: each.index == POISON and bool(each.output))
    crashes.play([poison, *neighbours])
    assert [each.masked for each in (poison, *neighbours)] == [Kind.LOST] + [""] * 8


def test_without_replay_an_episode_that_is_lost_in_its_deploy_is_deployed_again():
    world = ready_world()
    playing, starting = world.rollout([1, 2]), world.rollout([1, 2])
    world.step(playing)
    world.step(starting, working=False)
    replace_the_worker(world)
    world.play(playing, starting)
    assert (playing.masked, starting.masked) == (Kind.LOST, "")


def test_an_episode_whose_worker_always_dies_between_its_calls_is_masked_in_the_end():
    world = ready_world(replay=True, replay_attempts=1)
    rollout = world.rollout([1])
    world.step(rollout)
    for _ in range(11):
        world.settle()
        replace_the_worker(world)
    world.play(rollout)
    assert "each of 10 replays" in rollout.verdict.failure.reason
