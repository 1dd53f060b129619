"""What a new broker makes of the journal. The simulation holds the rest: no call runs twice, and no reward is wrong."""

import pytest

from broker.episodes import Kind
from tests.core.model.world import ready_world


def test_a_verdict_that_comes_before_its_verify_is_resent_is_kept():
    world = ready_world()
    rollout = world.rollout([1])
    for _ in range(2):
        world.step(rollout)
    world.step(rollout, working=False)
    world.restart_broker()
    away = world.facades.pop()
    world.settle()

    world.facades.append(away)
    world.settle()
    assert (rollout.masked, world.deploys) == ("", 1)


def test_a_first_call_that_is_resent_across_a_restart_counts_once():
    world = ready_world()
    rollout = world.rollout([1, 1])
    world.step(rollout)
    world.step(rollout, working=False)
    rollout.lose_connection()
    world.settle(working=False)
    world.restart_broker()
    world.play(rollout)
    assert (rollout.masked, rollout.outputs) == ("", ["1.0", "4.0"])


def test_an_episode_that_its_source_turned_away_is_taken_back_as_queued():
    world = ready_world(capacity=1, replay=True)
    rollout = world.rollout([1])
    world.step(rollout, working=False)
    world.settle(trouble=lambda _: "full")
    world.restart_broker()
    assert (world.core.open_episodes, world.core.pool.held) == (1, 0)

    world.play(rollout)
    assert not rollout.masked
    assert world.monitor.status(world.now).bundles[0].usage.replays == 0


@pytest.mark.parametrize(
    ("change", "kind", "reason"),
    [
        ({"reward": "other"}, Kind.LOST, "without the files of its version"),
        ({"idle_timeout": 1}, Kind.EXPIRED, "ended long ago"),
    ],
)
def test_an_episode_that_cannot_be_taken_back_is_masked_and_torn_down(change, kind, reason):
    world = ready_world(replay=True, queue_timeout=1)
    rollout = world.rollout([1])
    world.step(rollout)
    world.pass_time(3)
    world.tables["main"] = world.tables["main"].model_copy(update=change)
    world.recorded["main"] = [world.version()]
    world.restart_broker()
    world.play(rollout)
    assert rollout.masked == kind
    assert reason in rollout.verdict.failure.reason
    assert not any(worker.deployments for worker in world.workers)
