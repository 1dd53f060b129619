"""Real workers with no --capacity, whose episodes take real memory."""

import asyncio

import pytest

from broker.client import Client
from examples.stock import WORKSHOP
from tests.counting import reward_for
from tests.stack import status, tune, until, until_usage


async def bundle_of(broker):
    return (await status(broker))["bundles"][0]


async def a_turn():
    """Of the model."""
    await asyncio.sleep(1.5)


async def play(client, arguments, before_verify=None):
    async with client.play(split="all", index=1) as episode:
        await episode.call("act", arguments)
        if before_verify:
            await before_verify()
        verdict = await episode.verify()
    assert (verdict.failure, verdict.reward) == (None, reward_for(1, 0))


async def test_a_thousand_light_episodes_all_get_slots_and_a_number_that_is_given_then_holds(stack):
    broker = await stack.tunable_broker()
    assert [(await bundle_of(broker))[name] for name in ("capacity", "sized_by")] == [8, "demand"]
    async with Client(broker.address) as client:
        await asyncio.gather(*(play(client, {}) for _ in range(200)))
        barrier = asyncio.Barrier(1000)
        await asyncio.gather(*(play(client, {}, barrier.wait) for _ in range(1000)))

    await tune(broker, "capacity = 3")
    assert [(await bundle_of(broker))[name] for name in ("capacity", "sized_by")] == [3, "capacity"]


@pytest.mark.parametrize("where", ["worker", "child"])
async def test_episodes_that_take_their_memory_late_stay_within_a_jobs_allowance(stack, where):
    stack.environment["SLURM_MEM_PER_NODE"] = "600"
    broker = await stack.broker()
    async with Client(broker.address) as client:
        hoard = {"do": "hoard", "megabytes": 50, "where": where}
        await asyncio.gather(*(play(client, hoard, a_turn) for _ in range(40)))
        await until_usage(broker, held_slots=0)
    assert 45 < (await bundle_of(broker))["episode_memory"] < 100
    assert 4 <= stack.most_at_once() <= 8
    _, said = await stack.run("episode-broker", "status", f"--broker={broker.address}")
    assert "sized by memory at " in said


async def test_a_worker_with_slots_of_its_own_keeps_them_beside_one_that_follows_its_host(stack):
    broker = await stack.broker("--workers=0")
    stack.environment["SLURM_MEM_PER_NODE"] = "600"
    stack.worker(broker, "--slots=20")
    stack.worker(broker)

    async def slots():
        return sorted(each["slots"] for each in (await status(broker))["workers"] if each["health"] == "ready")

    async def both_are_ready():
        return len(await slots()) == 2

    await until(both_are_ready)
    assert await slots() == [1, 20]


async def test_episodes_that_the_worker_cannot_measure_get_only_its_first_slots(stack):
    stack.switch("elsewhere")
    broker = await stack.broker()
    async with Client(broker.address) as client:
        await asyncio.gather(*(play(client, {}, a_turn) for _ in range(24)))
    assert (stack.most_at_once(), (await bundle_of(broker))["sized_by"]) == (8, "slots")


async def test_a_bundles_own_processes_are_measured(stack):
    broker = await stack.broker("--reward=value", source=str(WORKSHOP))
    assert (await bundle_of(broker))["sized_by"] == "demand"
