"""An environment built with OpenEnv's own `create_app`, behind a facade and a broker."""

import asyncio

import pytest

from broker.episodes import Kind
from tests.sources.rollouts import PARAMS, TypedRollout, rows_of
from tests.stack import Rollout, until_usage

AT_ONCE = 256


@pytest.fixture
def server(openenv_server):
    return openenv_server


def row(target):
    params = {"input": "Count.", "tools": [{"type": "function", "name": "add"}]}
    return {PARAMS: params, "reset": {"target": target}}


def reward_for(target):
    """For counting there by ones. A call that ran twice or never gives another."""
    return 1 + (target - 1) / 4


async def count(rollout, start, stop):
    for number in range(start + 1, stop + 1):
        assert await rollout.call("add", {"amount": 1}) == f"count is {number}"


async def played(rollout, target):
    await count(await rollout.seed(), 0, target)
    reply = await rollout.verify()
    return reply["reward"], reply["mask_sample"]


async def test_a_plain_environment_plays_from_rows_in_either_flow_or_from_its_own_tasks(stack, session, server):
    broker = await stack.broker(f"rows={server.url}/counter", f"listed={server.url}/listed", source=None)
    plain, listed = await asyncio.gather(*(stack.facade(broker, f"--bundle={name}") for name in ("rows", "listed")))
    for flow in (Rollout, TypedRollout):
        assert await played(flow(session, plain, row(5)), 5) == (reward_for(5), False)
        second = (await rows_of(broker, "listed", "train"))[1]
        assert await played(flow(session, listed, second), 4) == (reward_for(4), False)


async def test_a_server_with_less_room_than_the_bundles_capacity_gets_every_rollout_scored(stack, session, server):
    facade = await stack.facade(await stack.broker("--capacity=8", source=f"{server.url}/single"))
    targets = [2, 3, 4] * 4
    results = await asyncio.gather(*(played(Rollout(session, facade, row(target)), target) for target in targets))
    assert results == [(reward_for(target), False) for target in targets]


async def in_mid_play(stack, session, server, *flags):
    """Rollouts that have each counted to 2, and their targets."""
    broker = await stack.broker(f"--capacity={AT_ONCE}", *flags, source=f"{server.url}/light")
    facade = await stack.facade(broker)
    targets = {await Rollout(session, facade, row(3 + n % 3)).seed(): 3 + n % 3 for n in range(AT_ONCE)}
    await asyncio.gather(*(count(rollout, 0, 2) for rollout in targets))
    return broker, targets


async def additions(session, server):
    """How many calls the server has run since it started."""
    async with session.get(f"{await asyncio.to_thread(lambda: server.url)}/additions") as reply:
        return await reply.json()


async def test_with_replay_rollouts_outlive_a_killed_server_and_get_the_fault_free_rewards(stack, session, server):
    async def finish(rollout, target):
        await count(rollout, 2, target)
        reply = await rollout.verify()
        return reply["reward"], reply["failure_reason"]

    broker, targets = await in_mid_play(stack, session, server, "--replay")
    server.kill()
    server.start()
    results = await asyncio.gather(*(finish(*each) for each in targets.items()))

    assert results == [(reward_for(target), None) for target in targets.values()]
    assert await additions(session, server) == sum(targets.values())
    await until_usage(broker, held_slots=0)


async def test_without_replay_they_are_masked_and_no_call_is_repeated(stack, session, server):
    async def finish(rollout):
        await rollout.call("add", {"amount": 1})
        reply = await rollout.verify()
        return reply["mask_sample"], reply["failure_kind"]

    _, targets = await in_mid_play(stack, session, server)
    server.kill()
    server.start()
    assert await additions(session, server) == 0

    assert await asyncio.gather(*map(finish, targets)) == [(True, Kind.LOST)] * AT_ONCE
    assert await additions(session, server) == 0
    assert await played(Rollout(session, next(iter(targets)).url, row(3)), 3) == (reward_for(3), False)
