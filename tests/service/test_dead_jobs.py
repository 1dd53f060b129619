"""A trainer that dies, in real processes. tests/core/test_reclaim.py has the rules."""

import asyncio

from broker.client import Client
from broker.episodes import Kind
from tests.counting import reward_for, row
from tests.stack import Rollout, assert_masked, until_usage


async def test_a_killed_job_of_2000_gives_way_and_a_slow_one_is_not_masked(stack, session):
    broker = await stack.broker("--capacity=16", "--job-timeout=2")
    dead, other, slow = await asyncio.gather(*(stack.facade(broker, f"--job={job}") for job in ("dead", "b", "c")))
    thinking = await Rollout(session, slow, row(7)).seed()
    await thinking.call("increment")
    await asyncio.gather(*(Rollout(session, dead).seed() for _ in range(2000)))
    await until_usage(broker, active=16)

    await dead.kill()

    assert (await Rollout(session, other, row(3)).count_to(2))["reward"] == reward_for(3, 2)
    await until_usage(broker, held_slots=1)
    assert len(stack.events("start")) == 17
    await thinking.call("increment")
    assert (await thinking.verify())["reward"] == reward_for(7, 2)


async def test_the_admin_cancels_an_episode_or_a_job_and_a_crash_does_not_bring_them_back(stack, session):
    broker = await stack.broker("--capacity=2")
    facade = await stack.facade(broker, "--job=train")

    async def cancel(*arguments):
        variables = {"EPISODE_BROKER_JOB": "train"}  # which is the facade's, and must not choose
        return await stack.run("episode-broker", "cancel", f"--broker={broker.address}", *arguments, env=variables)

    rollouts = [await Rollout(session, facade).seed() for _ in range(3)]
    async with Client(broker.address, job="mine") as client, client.play("", "all", 0) as first:
        assert await cancel(first.id) == (0, "cancelled 1 episode\n")
        assert (await first.verify()).failure.kind == Kind.CLOSED
        assert await cancel(first.id) == (0, "the episode had ended already\n")
        async with client.play("", "all", 0):
            assert await client.cancel(job="mine") == 1

    assert (await cancel())[0] == 2
    status, said = await cancel("--job=trian")
    assert status == 1 and 'job "trian" has no open episode' in said
    assert await cancel("--job=train") == (0, "cancelled 3 episodes\n")
    await broker.restart()
    for rollout in rollouts:
        assert_masked(await rollout.verify(), Kind.CLOSED, "an admin cancelled it")
    await until_usage(broker, held_slots=0, queued=0)
