"""What a new broker makes of the journal. The simulation holds the rest: no call runs twice, and no reward is wrong."""

import math

import pytest

from broker.episodes import Kind
from broker.monitor.queue_causes import limit_of
from broker.wire import broker_pb2 as pb
from tests.core.model.world import WORKER_TIMEOUT, ready_world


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


def restart_with_a_spare_on_an_absent_worker(**settings):
    """The journal knows the worker by an episode, and nothing of the spare. Another worker is ready."""
    world = ready_world(**settings)
    world.step(world.rollout([1]))
    world.event(world.core.warm, pb.WarmRequest(tasks=[{"split": "all", "index": 3}], copies=1))
    world.settle()
    absent = world.workers.pop()
    world.disconnect(absent)
    world.restart_broker()
    return world, absent, world.add_worker()


@pytest.mark.parametrize("limit", ["capacity", "total_capacity"])
@pytest.mark.parametrize("comes_back", [True, False])
def test_a_capacity_holds_while_a_worker_may_have_slots_that_the_journal_lacks(limit, comes_back):
    world, absent, other = restart_with_a_spare_on_an_absent_worker(capacity=2 if limit == "capacity" else None)
    world.core.pool.configure(2 if limit == "total_capacity" else math.inf, {})
    rollout = world.rollout([1])
    world.step(rollout)
    assert (len(absent.deployments), len(other.deployments)) == (2, 0)
    assert limit_of(world.core.pool, world.core.bundles["main"].pooled, world.now) is None, "status blames a setting"

    if comes_back:
        world.workers.append(absent)
    else:
        world.pass_time(WORKER_TIMEOUT)
    world.play(rollout)
    assert (rollout.masked, rollout.outputs) == ("", ["1.0"])


def test_a_worker_that_is_being_replaced_is_still_waited_for_until_it_has_closed_its_spares():
    world = ready_world(capacity=1)
    world.event(world.core.warm, pb.WarmRequest(tasks=[{"split": "all", "index": 3}], copies=1))
    world.settle()
    world.restart_broker()
    absent = world.workers.pop()
    world.core.workers["main"].adopt(absent.name)
    world.event(world.core.retire_worker, world.core.workers["main"], absent.name)
    other = world.add_worker()
    world.step(world.rollout([1]))
    world.pass_time(1)
    world.settle()
    assert (len(absent.deployments), len(other.deployments)) == (1, 0)

    world.workers.append(absent)
    world.settle()
    assert (len(absent.deployments), len(other.deployments)) == (0, 1)


def test_without_a_capacity_no_episode_waits_for_an_absent_worker():
    world, _, _ = restart_with_a_spare_on_an_absent_worker()
    rollout = world.rollout([1])
    world.play(rollout)
    assert (rollout.masked, rollout.outputs) == ("", ["1.0"])
