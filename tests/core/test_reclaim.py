"""Slots come back from dead jobs and forgotten episodes, and never from a job that is only slow."""

import pytest

from broker.episodes import BrokerError, Kind
from broker.pool.queue import Share
from broker.wire import broker_pb2 as pb
from tests.core.model.trainer import Rollout
from tests.core.model.world import World

TIMEOUT = 60


def started(**settings):
    world = World(**settings)
    for bundle in world.tables:
        world.add_worker(bundle)
    world.settle()
    return world


def launch(world, job, count, *, calls=1, turn=0, **options):
    """Seeds, and makes the first calls of each rollout, each after `turn` seconds."""
    facade = world.add_facade(job=job)
    rollouts = [Rollout(world, facade, [1, 2, 3], job=job, **options) for _ in range(count)]
    world.step(*rollouts)
    for _ in range(calls):
        wait(world, turn)
        world.step(*(each for each in rollouts if not each.request))
    return rollouts


def wait(world, seconds):
    for _ in range(seconds):
        world.pass_time(1)
        world.settle()


def kill(world, rollouts):
    world.end(rollouts[0].facade)
    world.settle()


def revive(world, rollouts):
    facade = world.add_facade(job=rollouts[0].seed.job)
    for rollout in rollouts:
        rollout.facade = facade
        rollout.request = None
    world.play(*rollouts)
    return [each.masked for each in rollouts]


@pytest.mark.parametrize("calls", [0, 1])
def test_a_dead_jobs_slots_go_to_the_next_job_at_the_timeout_and_its_queue_is_not_deployed(calls):
    world = started(capacity=4)
    kill(world, launch(world, "dead", 500, calls=calls))
    waiting = launch(world, "next", 4)

    wait(world, TIMEOUT - 1)
    assert not any(each.outputs for each in waiting)
    wait(world, 2)
    world.play(*waiting)
    wait(world, 5)

    assert [each.masked for each in waiting] == [""] * 4
    assert (world.deploys, world.core.pool.held) == (8, 0)


@pytest.mark.parametrize(
    ("replay", "calls", "first"), [(False, 1, Kind.EXPIRED), (True, 1, ""), (False, 0, "")], ids=str
)
def test_a_job_that_comes_back_has_lost_only_what_cannot_be_rebuilt(replay, calls, first):
    world = started(capacity=1, replay=replay)
    away = launch(world, "away", 3, calls=calls)
    kill(world, away)
    other = launch(world, "other", 1)
    wait(world, TIMEOUT + 1)
    world.play(*other)

    assert revive(world, away) == [first, "", ""]


def test_a_dead_job_keeps_its_slots_while_nobody_waits_and_loses_them_as_soon_as_one_does():
    world = started(capacity=2)
    away = launch(world, "away", 1)
    dead = launch(world, "dead", 1)
    kill(world, away)
    kill(world, dead)
    wait(world, 3 * TIMEOUT)
    assert revive(world, away) == [""]

    late = launch(world, "late", 2)
    wait(world, 1)
    assert all(each.outputs for each in late)


@pytest.mark.parametrize("restart", [False, True])
def test_a_job_whose_model_thinks_for_long_loses_nothing(restart):
    world = started(capacity=2)
    slow = launch(world, "slow", 2)
    other = launch(world, "other", 2)
    if restart:
        world.restart_broker()
    wait(world, 10 * TIMEOUT)

    world.play(*slow, *other)
    assert [each.masked for each in (*slow, *other)] == [""] * 4
    assert world.deploys == 4


def test_a_job_lives_while_any_of_its_facades_does():
    world = started(capacity=1)
    shared = launch(world, "shared", 1)
    world.add_facade(job="shared")
    kill(world, shared)
    launch(world, "other", 1)
    wait(world, 2 * TIMEOUT)
    assert revive(world, shared) == [""]


def test_a_client_whose_host_has_vanished_does_not_keep_its_job_alive():
    world = started(capacity=1)
    [vanished] = launch(world, "vanished", 1)
    [other] = launch(world, "other", 1)
    vanished.facade.wire.missed = 3
    wait(world, TIMEOUT + 1)
    assert other.outputs


def test_a_restart_does_not_revive_a_dead_jobs_queue():
    world = started(capacity=2)
    kill(world, launch(world, "dead", 100, calls=0))
    for _ in range(2):
        world.restart_broker()
        waiting = launch(world, "next", 2)
        wait(world, TIMEOUT + 1)
        world.play(*waiting)
        assert [each.masked for each in waiting] == ["", ""]
    assert (world.deploys, world.core.pool.held) == (6, 0)


def test_a_dead_job_gives_way_to_another_bundle_under_the_total_capacity():
    world = started(bundles=("main", "other"))
    world.core.pool.configure(2, {})
    kill(world, launch(world, "dead", 2))
    [waiting] = launch(world, "next", 1, bundle="other")
    wait(world, TIMEOUT + 1)
    assert waiting.outputs


@pytest.mark.parametrize("cap", [4, 99], ids=["its own cap", "the bundle's capacity"])
def test_with_replay_a_trainer_that_restarts_under_its_name_gets_its_slots_back(cap):
    world = started(capacity=min(8, cap + 4), replay=True)
    world.core.pool.configure(99, {"train": Share(cap=cap)})
    played = launch(world, "train", 8, turn=2)
    queued = launch(world, "train", 200, calls=0)
    kill(world, played)
    kill(world, queued)
    again = launch(world, "train", 4, turn=2)

    wait(world, TIMEOUT)
    world.play(*again)

    assert [each.masked for each in again] == [""] * 4
    assert world.deploys == min(8, cap) + 4
    assert revive(world, played) == [""] * 8


@pytest.mark.parametrize(
    ("replay", "turn", "silence", "gives_way"),
    [(True, 30, 115, False), (True, 30, 125, True), (True, 1, 55, False), (True, 1, 65, True), (False, 1, 600, False)],
)
def test_silence_costs_a_slot_only_with_replay_and_far_past_the_usual_turn(replay, turn, silence, gives_way):
    world = started(capacity=1, replay=replay)
    [silent] = launch(world, "train", 1, calls=2, turn=turn)
    [waiting] = launch(world, "other", 1)

    wait(world, silence)

    assert bool(waiting.outputs) == gives_way
    world.play(silent, waiting)
    assert (silent.masked, waiting.masked) == ("", "")


def test_silence_costs_nothing_while_nobody_waits():
    world = started(capacity=1, replay=True)
    [silent] = launch(world, "train", 1, turn=1)
    wait(world, 10 * TIMEOUT)
    world.play(silent)
    assert world.deploys == 1


def cancel(world, **what):
    cancelled = world.event(world.core.cancel, pb.CancelRequest(**what))
    world.settle()
    return cancelled


def test_cancelling_a_job_masks_all_of_its_episodes_deploys_none_and_spares_the_others():
    world = started(capacity=2, max_queue=1000)
    doomed = launch(world, "doomed", 2000)
    other = launch(world, "other", 1)

    assert cancel(world, job="doomed") == 2000

    world.play(*doomed, *other)
    assert {each.masked for each in doomed} == {Kind.CLOSED}
    assert (other[0].masked, world.deploys, world.core.pool.held) == ("", 3, 0)
    assert cancel(world, job="doomed") == 0


def test_cancelling_an_episode_leaves_its_siblings_and_any_verdict_that_it_has():
    world = started()
    doomed, sibling = launch(world, "job", 2)
    assert cancel(world, episode=doomed.id) == 1
    world.play(doomed, sibling)
    assert (doomed.masked, sibling.masked) == (Kind.CLOSED, "")

    assert cancel(world, episode=sibling.id) == 0
    world.step(sibling)
    assert sibling.masked == ""
    with pytest.raises(BrokerError, match='knows no episode "typo"'):
        cancel(world, episode="typo")


def test_a_dead_jobs_slots_on_an_old_version_go_to_a_job_that_waits_on_the_new():
    world = started(capacity=4)
    kill(world, launch(world, "dead", 4))
    world.reload(1)
    world.add_worker()
    waiting = launch(world, "next", 4)

    wait(world, TIMEOUT + 2)
    assert all(each.outputs for each in waiting)
