"""Slots that follow the host."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.episodes import MIB
from broker.pool.sizing import UNSEEN_MEMORY, Bound, Claim, Cost, Gauge, cost_of_an_episode, fit, more_workers
from broker.wire import broker_pb2 as pb
from broker.workers.meter import Footprint

GIB = 1024 * MIB
HOST = {"memory_limit": 10 * GIB, "memory_available": 9 * GIB, "cores": 8, "descriptor_limit": 2**20}
ROOM = 6 * GIB
"""Three quarters of what is free, less a tenth of the whole."""


def gauge(seconds=10, idle=0, **figures):
    load = pb.Load(**HOST | figures)
    made = Gauge(load, 0)
    made.note_idle(idle)
    made.note(load, seconds, seconds)
    return made


def claim(cost=MIB, held=0, waiting=10_000, **figures):
    return Claim(gauge(**{"deployed": held} | figures), Cost(cost), held, waiting)


def sizes(*claims):
    fitted = fit(claims).sizes
    return [fitted[each] for each in claims]


@pytest.mark.parametrize(
    ("figures", "size"),
    [
        ({}, (8, Bound.DEMAND)),
        ({"held": 100}, (200, Bound.DEMAND)),
        ({"held": 100, "deployed": 10}, (20, Bound.DEMAND)),
        ({"cost": GIB}, (6, Bound.MEMORY)),
        ({"cost": 20 * GIB}, (1, Bound.MEMORY)),
        ({"cost": GIB, "memory_available": 5 * GIB}, (3, Bound.MEMORY)),
        ({"cost": GIB, "memory_when_empty": 5 * GIB}, (3, Bound.MEMORY)),
        ({"held": 100, "idle": 30, "host_cpu": 100}, (60, Bound.CPU)),
        ({"held": 100, "idle": 0, "host_cpu": 100}, (8, Bound.CPU)),
        ({"held": 100, "idle": 100, "host_cpu": 100}, (200, Bound.DEMAND)),
        ({"held": 100, "idle": 0, "host_cpu": 10}, (200, Bound.DEMAND)),
        ({"held": 100, "idle": 30, "host_cpu": 20, "own_cpu": 100}, (60, Bound.WORKERS)),
        ({"held": 100, "descriptors": 400, "descriptor_limit": 1024}, (128, Bound.DESCRIPTORS)),
    ],
    ids=[
        "at first",
        "doubles",
        "only once its deploys have shown what they take",
        "large episodes",
        "one that is too large is still tried",
        "another program has taken memory",
        "a Slurm job's, of which only the workers know the use",
        "episodes wait for CPU",
        "all of them do",
        "another program fills the cores, and no episode minds",
        "tools that wait for something else",
        "its own Python is the limit",
        "few descriptors",
    ],
)
def test_a_workers_size(figures, size):
    assert sizes(claim(**figures)) == [size]


def test_the_memory_that_its_own_episodes_take_does_not_shrink_it():
    full = claim(GIB, 6, memory_available=3 * GIB, memory_of_all=6 * GIB, memory_of_one=GIB)
    assert sizes(full) == [(6, Bound.MEMORY)]


def test_a_look_from_before_the_episodes_ended_makes_no_room():
    assert sizes(claim(GIB, memory_of_all=6 * GIB, memory_of_one=GIB)) == [(6, Bound.MEMORY)]


def test_an_idle_bundle_leaves_its_room_to_a_busy_one_which_gives_half_back_as_its_episodes_end():
    def hog(held):
        taken = held * 64 * MIB
        return claim(64 * MIB, held, memory_available=9 * GIB - taken, memory_of_all=taken, memory_of_one=64 * MIB)

    assert [size.slots for size in sizes(hog(96), claim(512 * MIB, waiting=0))] == [96, 1]
    assert [size.slots for size in sizes(hog(96), claim(512 * MIB))] == [48, 1]
    assert [size.slots for size in sizes(hog(72), claim(512 * MIB))] == [48, 3]
    assert [size.slots for size in sizes(hog(48), claim(512 * MIB))] == [48, 6]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 2048), st.integers(0, 200), st.integers(0, 500)), min_size=1, max_size=6))
def test_no_slot_past_a_workers_first_is_offered_unless_all_would_fit(workers):
    claims = [claim(megabytes * MIB, held, waiting) for megabytes, held, waiting in workers]
    offered = {each: size.slots for each, size in fit(claims).sizes.items() if size.slots > max(1, each.held)}
    assert not offered or sum(offered.get(each, each.held) * each.cost.size for each in claims) <= ROOM


def test_an_episode_is_taken_to_be_large_until_some_have_ended_or_lasted():
    assert cost_of_an_episode([gauge(0, deployed=8, memory_of_one=MIB)]) == (UNSEEN_MEMORY, Bound.CAUTION)
    assert cost_of_an_episode([gauge(60, deployed=8), gauge(60, deployed=8)]).size == UNSEEN_MEMORY / 2
    assert cost_of_an_episode([gauge(scored=3), gauge(scored=4)]).size == UNSEEN_MEMORY / 8
    assert cost_of_an_episode([gauge(scored=999), gauge(memory_of_one=200 * MIB)]) == (200 * MIB, Bound.MEMORY)


@pytest.mark.parametrize(
    ("count", "figures", "spare", "more"),
    [
        (2, {}, GIB, 2),
        (7, {}, GIB, 1),
        (2, {}, 150 * MIB, 1),
        (2, {"seconds": 1}, GIB, 0),
        (2, {"host_cpu": 95}, GIB, 0),
        (2, {"own_cpu": 40}, GIB, 0),
    ],
    ids=["doubles", "one for each core", "memory", "too soon to say", "no core is free", "they are not the limit"],
)
def test_workers_that_fill_their_cores_get_company(count, figures, spare, more):
    pegged = {"deployed": 50, "idle": 5, "own_cpu": 100, "host_cpu": 30, "memory_when_empty": 100 * MIB}
    assert more_workers([gauge(**pegged | figures) for _ in range(count)], spare) == more


@pytest.mark.parametrize(
    ("looks", "of_one"),
    [
        ([(100, 0), (110, 10), (2100, 10), (110, 10)], 200),
        ([(100, 0), (205, 1), (200, 0)], 5),
        ([(100, 0), (1100, 100), (1100, 1), (1100, 100)], 10),
        ([(100, 0), (1100, 100), (1100, 5)], 200),
    ],
    ids=["its peak", "a library that the first one loaded", "a heap that has not shrunk", "larger ones have come"],
)
def test_an_episodes_memory(looks, of_one):
    footprint = Footprint()
    for look in looks:
        footprint.note(*look)
    assert footprint.of_one == of_one
