"""Advice on runs of the real core: it is given only when following it would help."""

import pytest

from broker.settings.options import ServeOptions
from broker.settings.reading import Settings
from tests.core.model.world import World, ready_world
from tests.monitor.scenes import bundle_of, score, seeded, wait


def advice(world):
    return bundle_of(world).advice


def configure(world, **own):
    """As a reload does, with these settings in the bundle's own table."""
    table = world.tables["main"].model_copy(update=own)
    options = ServeOptions(bundles={"main": {"source": table.source, **own}})
    world.core.configure(Settings(options, {"main": table}))
    wait(world, 1)


def world_with_slots(*slots, launched=False, **settings):
    """Its workers say how many slots they have, as hand-started ones may, and those on Ray do."""
    world = World(**settings)
    world.add_facade()
    for count in slots:
        worker = world.add_worker()
        worker.connect()
        worker.wire.up[0].join.slots = count
        if launched:
            world.core.workers["main"].expect(worker.name, 60)
    world.settle()
    return world


def test_an_episode_is_idle_by_the_turns_of_its_own_job():
    world = ready_world(capacity=200)
    slow = seeded(world, 60, [1, 2, 3], job="slow")
    for _ in range(3):
        wait(world, 24)
        score(world, 100, thinking=1, job="quick")
        assert "Idle" not in advice(world)
        world.step(*slow)
    world.play(*slow)
    seeded(world, 60, job="slow")
    score(world, 100, thinking=1, job="quick")
    wait(world, 25)
    assert "Idle" not in advice(world)

    seeded(world, 60, job="quick")
    wait(world, 25)
    assert advice(world).startswith("Idle episodes: 60 of 200 slots") and '60 of job "quick"' in advice(world)


def test_a_pause_of_the_broker_is_not_blamed_on_the_model():
    world = ready_world()
    rollouts = seeded(world, 4)
    wait(world, 1)
    world.now += 12
    wait(world, 1)
    assert advice(world).startswith("The broker was paused, 0s ago. It did not run for 12 s.")
    world.play(*rollouts)
    assert advice(world).startswith("The broker was paused")
    wait(world, 301)
    score(world, 4, thinking=3)
    assert advice(world).startswith("Slow model")


def test_a_short_queue_is_forgotten_once_the_pool_is_idle():
    world = ready_world(capacity=1)
    rollouts = seeded(world, 2)
    world.pass_time(1.4)
    assert advice(world).startswith("Too few slots")
    world.play(*rollouts)
    assert bundle_of(world).usage.recent_seconds["queue"] == pytest.approx(0.7, abs=0.01)
    assert (advice(world), bundle_of(world).condition) == ("", "healthy")


def test_a_capacity_that_has_been_raised_is_not_advised_again():
    world = ready_world(capacity=2)
    score(world, 8, thinking=10)
    assert advice(world).startswith("Too few slots: the queue took") and "Raise --capacity (now 2)" in advice(world)
    configure(world, capacity=16)
    assert (advice(world), bundle_of(world).condition) == ("", "healthy")
    score(world, 40, thinking=10)
    assert "Raise capacity in the config's [bundles.main] table (now 16)." in advice(world)


@pytest.mark.parametrize(
    ("busy_hosts", "working", "cause"),
    [({""}, False, "Short of CPU"), ({""}, True, "Too few slots"), ({"another"}, False, "Too few slots")],
    ids=["tools on a busy host", "a model that leaves the slots idle", "another host is busy"],
)
def test_more_slots_are_not_advised_for_a_host_that_has_no_cpu_for_them(busy_hosts, working, cause):
    world = ready_world(capacity=2)
    world.monitor.busy_hosts = frozenset(busy_hosts)
    rollouts = seeded(world, 8, [1])
    wait(world, 4)
    world.step(*rollouts, working=working)
    wait(world, 4, working=working)
    assert advice(world).startswith(f"{cause}: 6 queued")
    assert ("--capacity" in advice(world)) == (cause == "Too few slots")

    world.monitor.busy_hosts = frozenset()
    world.settle()
    world.play(*rollouts)
    assert advice(world).startswith(f"{cause}: the queue took")


@pytest.mark.parametrize(
    ("slots", "settings", "fix"),
    [
        ((0,), {}, "The workers offer 8. Set --capacity to more than that."),
        ((2, 3), {"capacity": 64}, "The workers offer 5. Start more, or start them with a higher --slots."),
        ((8,), {"capacity": 4}, "Raise --capacity (now 4)."),
        ((4,), {"capacity": 4}, "offer no more either. Start more, or start them with a higher --slots."),
        ((8,), {"launched": True}, "The workers offer 8. Raise --max-workers (now 1)."),
        ((8,), {"launched": True, "max_workers": 4}, "add nodes to its cluster."),
    ],
)
def test_advice_names_the_setting_that_would_give_more_slots(slots, settings, fix):
    world = world_with_slots(*slots, **settings)
    seeded(world, 20)
    wait(world, 2)
    assert advice(world).endswith(fix)


def test_another_worker_or_leave_for_one_ends_the_advice_to_add_one():
    by_hand = world_with_slots(2)
    on_ray = world_with_slots(8, launched=True)
    for world in (by_hand, on_ray):
        score(world, 20, thinking=10)
        assert advice(world).startswith("Too few slots")
    by_hand.add_worker()
    by_hand.settle()
    configure(on_ray, max_workers=4)
    assert advice(by_hand) == advice(on_ray) == ""
