"""The real core, with workers that report their load."""

import pytest

from broker.episodes import MIB
from tests.core.model.world import World
from tests.monitor.scenes import bundle_of, printed, seeded, wait

HOST = {"memory_limit": 10_000 * MIB, "memory_available": 9000 * MIB, "cores": 8, "scored": 10_000}
"""Its episodes may take 6,000 MiB."""
PEGGED = {"own_cpu": 100, "host_cpu": 20}


def add_worker(world, bundle="main", **load):
    worker = world.add_worker(bundle)
    worker.load = HOST | load
    world.core.workers[bundle].expect(worker.name, 60)
    world.settle()


def crowded(count=100, settings=(), **load):
    world = World(**dict(settings))
    world.add_facade()
    add_worker(world, **load)
    rollouts = seeded(world, count, [1])
    is_pegged = "host_cpu" in load
    if is_pegged:  # its calls never end
        world.step(*rollouts, working=False)
    wait(world, 30, working=not is_pegged)
    return world


def test_a_queue_gets_slots_while_the_host_has_room():
    bundle = bundle_of(crowded(1000))
    assert (bundle.usage.queued, bundle.usage.slots["active"], bundle.sized_by) == (0, 1000, "demand")


@pytest.mark.parametrize(
    ("load", "slots", "sized_by", "advice"),
    [
        ({"memory_of_one": 200 * MIB}, 30, "memory at 200 MiB an episode", "Short of memory"),
        ({"scored": 0}, 13, "caution at ", "A small first wave"),
        ({"host_cpu": 100}, 8, "CPU", "Short of CPU"),
        (PEGGED, 8, "the workers' own CPU", "Too few workers"),
    ],
)
def test_status_says_what_has_set_the_size_and_what_would_raise_it(load, slots, sized_by, advice):
    world = crowded(**load)
    assert bundle_of(world).capacity == pytest.approx(slots, abs=1)
    assert f"sized by {sized_by}" in printed(world)
    assert bundle_of(world).advice.startswith(advice)


def test_no_more_episodes_start_than_fit_even_before_the_first_tick():
    world = World()
    world.add_facade()
    add_worker(world, memory_of_one=2000 * MIB)
    seeded(world, 8)
    assert world.deploys == 3


def test_a_capacity_holds_whatever_the_host_has():
    bundle = bundle_of(crowded(settings={"capacity": 50}, memory_of_one=2000 * MIB))
    assert (bundle.usage.slots["active"], bundle.sized_by) == (50, "capacity")


@pytest.mark.parametrize(("allowance", "slots"), [("", 3), ("another job", 6)])
def test_bundles_share_an_allowance(allowance, slots):
    world = World(bundles=("main", "other"))
    add_worker(world, "main", memory_of_one=1000 * MIB)
    add_worker(world, "other", memory_of_one=1000 * MIB, allowance=allowance)
    assert [served.pooled.capacity for served in world.core.bundles.values()] == [slots, slots]


@pytest.mark.parametrize(("settings", "added"), [({}, 1), ({"workers": 1}, 0), ({"capacity": 8}, 0)])
def test_a_worker_that_fills_its_core_is_joined_by_another_unless_a_number_was_given(settings, added):
    assert crowded(settings=settings, **PEGGED).core.workers["main"].added == added
