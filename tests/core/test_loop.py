import pytest

from broker.episodes import Kind
from broker.play.calls import CallLog
from broker.wire import broker_pb2 as pb
from tests.core.model.world import ready_world


def two_in_play(world):
    rollouts = [world.rollout([1, 2]) for _ in range(2)]
    for _ in range(2):
        world.step(*rollouts)
    return rollouts


def assert_only_the_first_is_lost(world, victim, neighbour, reason):
    world.play(victim, neighbour)
    assert (victim.masked, neighbour.masked) == (Kind.BROKER_ERROR, "")
    assert reason in victim.verdict.failure.reason
    world.settle()
    assert not world.workers[0].deployments


def test_an_event_that_cannot_happen_costs_only_its_episode(caplog):
    world = ready_world()
    victim, neighbour = two_in_play(world)
    [worker] = world.workers
    worker.report(pb.Report(slot=min(worker.deployments), step=7, output={}))
    world.settle()
    assert_only_the_first_is_lost(world, victim, neighbour, "answered call 7, which it was not given")
    assert "gave up an episode" in caplog.text


def test_a_bug_in_a_play_costs_only_its_episode(monkeypatch):
    world = ready_world()
    victim, neighbour = two_in_play(world)
    with monkeypatch.context() as patch:
        patch.setattr(CallLog, "add", lambda *_, **__: 1 / 0)
        world.step(victim)
    assert_only_the_first_is_lost(world, victim, neighbour, "division by zero")


def test_nothing_can_enter_the_loop_from_within_it(monkeypatch):
    world = ready_world()
    monkeypatch.setattr(world.journal, "nudge", lambda: world.core.committed(world.now))
    with pytest.raises(RuntimeError, match="inside another"):
        world.step(world.rollout())
