"""Real runs with one thing wrong. A fault lasts until status has named it, so a busy machine only makes it longer."""

import asyncio
import contextlib
import time

import pytest

from broker.client import Client
from tests.monitor.watching import config_for
from tests.stack import status, until, until_usage

LEAST_FAULT = 2.0
"""Seconds, so that the fault also outweighs the noise in the episodes' final times."""


async def advice(broker):
    return (await status(broker))["bundles"][0]["advice"]


async def until_advised(broker, cause):
    async def said():
        return line if (line := await advice(broker)).startswith(cause) else None

    return await until(said, f"the advice {cause!r}")


@contextlib.asynccontextmanager
async def running(broker, episodes, job="default"):
    """Rollouts whose model thinks until the event is set."""
    replied = asyncio.Event()

    async def rollout(index):
        async with client.play(split="all", index=index) as episode:
            await episode.call("increment", {"while": "hold-tool"})
            await replied.wait()
            assert (await episode.verify()).failure is None

    async with Client(broker.address, job=job) as client, asyncio.TaskGroup() as tasks:
        for index in range(episodes):
            tasks.create_task(rollout(index))
        yield replied


async def lasting(broker, cause):
    """The advice, once it has named the cause for long enough."""
    began = time.monotonic()
    await until_advised(broker, cause)
    await asyncio.sleep(max(LEAST_FAULT, time.monotonic() - began))
    return await advice(broker)


@pytest.mark.parametrize(
    ("flag", "cause", "setting"),
    [
        ("--capacity=2", "Too few slots:", "--capacity (now 2)"),
        ("--total-capacity=2", "Too few slots across bundles:", "--total-capacity (now 2)"),
        ("--capacity=16", "Too few slots for a job:", 'job "capped" (now 2)'),
    ],
)
async def test_too_few_slots_are_named_during_a_run_and_after_it(stack, flag, cause, setting):
    config = config_for(stack, "count", "[jobs.capped]\ncap = 2" if "job" in cause else "")
    broker = await stack.broker(flag, config, source=None)
    assert await advice(broker) == ""
    async with running(broker, 8, job="capped") as replied:
        during = await lasting(broker, cause)
        replied.set()
    after = await advice(broker)
    assert during.startswith(f"{cause} 6 queued") and setting in during
    assert after.startswith(f"{cause} the queue took") and setting in after


@pytest.mark.parametrize(
    ("switch", "cause"), [("hold-deploy", "Slow deploys"), ("hold-tool", "Slow tools"), ("hold-score", "Slow scoring")]
)
async def test_a_slow_environment_is_named_during_a_run_and_after_it(stack, switch, cause):
    broker = await stack.broker()
    stack.switch(switch)
    async with running(broker, 4) as replied:
        replied.set()
        assert (await lasting(broker, cause)).startswith(cause)
        stack.switch(switch, on=False)
    assert (await advice(broker)).startswith(cause)


async def test_a_slow_model_is_named_during_a_run_and_after_it(stack):
    broker = await stack.broker()
    async with running(broker, 4) as replied:
        assert (await lasting(broker, "Slow model")).startswith("Slow model")
        replied.set()
    assert (await advice(broker)).startswith("Slow model")


async def test_a_deploy_that_overlaps_the_first_turn_is_not_blamed(stack):
    broker = await stack.broker()
    stack.switch("hold-deploy")
    async with Client(broker.address) as client, client.play(split="all") as episode:
        await until_usage(broker, starting=1)
        await asyncio.sleep(1)  # the model's first turn
        assert await advice(broker) == ""
        call = asyncio.create_task(episode.call("increment"))
        await until_advised(broker, "Slow deploys")
        stack.switch("hold-deploy", on=False)
        await call


async def test_each_cause_of_a_queue_with_free_slots_is_told_apart(stack):
    broker = await stack.broker("--max-deploys=1")
    stack.switch("hold-deploy")
    async with Client(broker.address) as client, contextlib.AsyncExitStack() as seeded:
        for index in range(8):
            await seeded.enter_async_context(client.play(split="all", index=index))
        assert "--max-deploys" in await until_advised(broker, "Too few deploys at once")
        stack.switch("full")
        stack.switch("hold-deploy", on=False)
        await until_advised(broker, "Too few slots at the source")
        stack.switch("fail-deploy", text="no such image")
        stack.switch("full", on=False)
        assert "no such image" in await until_advised(broker, "Episodes cannot start")


async def test_abandoned_episodes_are_told_from_a_slow_model(stack):
    broker = await stack.broker("--capacity=4")
    async with running(broker, 2) as replied:
        replied.set()
    async with running(broker, 3) as replied:
        assert "3 of 4 slots" in await until_advised(broker, "Idle episodes")
        replied.set()
