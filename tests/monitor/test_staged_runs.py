"""Real runs with one thing wrong. A fault lasts until status has named it, so a busy machine only makes it longer."""

import asyncio
import contextlib
import os
import signal
import time

import pytest

from broker.client import Client
from broker.episodes import BrokerError, Kind
from tests import counting
from tests.monitor.watching import break_an_episode, broker_with_page, config_for, scrape
from tests.stack import Rollout, status, until, until_usage, workers

LEAST_FAULT = 5.0
"""Seconds, so that the fault is still worth a word once its episodes have ended."""


async def advice(broker):
    return (await status(broker))["bundles"][0]["advice"]


async def until_advised(broker, cause):
    async def said():
        return line if (line := await advice(broker)).startswith(cause) else None

    return await until(said, f"the advice {cause!r}")


async def printed(stack, broker, *arguments):
    code, output = await stack.run("episode-broker", "status", f"--broker={broker.address}", *arguments)
    assert code == 0, output
    return " ".join(output.split())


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
    async with running(broker, 4, job="capped") as replied:
        during = await lasting(broker, cause)
        replied.set()
    after = await advice(broker)
    assert during.startswith(f"{cause} 2 queued") and setting in during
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


async def test_a_mask_is_printed_with_a_command_that_shows_its_episode(stack):
    broker = await stack.broker()
    async with Client(broker.address) as client:
        episode = await break_an_episode(client, "the table is locked")
    text = await printed(stack, broker)
    assert text.startswith("Counting is failing") and f"the table is locked episode-broker episodes {episode}" in text
    code, output = await stack.run("episode-broker", "episodes", episode, f"--broker={broker.address}")
    assert code == 0 and "the table is locked" in output
    code, output = await stack.run("episode-broker", "status", "--detail=other", f"--broker={broker.address}")
    assert (code, output) == (1, 'error: the broker has no bundle "other". It has: Counting.\n')


async def test_a_frozen_worker_its_loss_the_replays_reloads_and_a_restart_are_all_told(stack):
    began = time.time()
    config = config_for(stack, "count", "replay = true\ncapacity = 4")
    broker = await stack.broker(config, source=None)
    [worker] = await workers(broker)
    stack.switch("hold-tool")
    async with running(broker, 2) as replied:
        await until(lambda: len(stack.events("waiting")) == 2)
        os.kill(worker["pid"], signal.SIGSTOP)
        try:
            await until(lambda: workers(broker, "silent"))
            frozen = await printed(stack, broker)
        finally:
            os.kill(worker["pid"], signal.SIGKILL)
        assert f"Worker {worker['id']} (pid {worker['pid']} on " in frozen and "Slow tools" not in frozen
        await until(lambda: len(stack.events("waiting")) == 4)

        config_for(stack, "count", "capacity = -1")
        with pytest.raises(BrokerError):
            await Client(broker.address).reload()
        config_for(stack, "count", "replay = true\ncapacity = 5")
        await Client(broker.address).reload()
        now = await status(broker)
        kinds = [(each["kind"], each["count"]) for each in now["incidents"]]
        assert kinds[:2] == [("reloaded", 1), ("reload_refused", 1)]
        assert {("replayed", 2), ("worker_lost", 1), ("started", 1)} <= set(kinds[2:])
        assert [each["detail"] for each in now["incidents"][:2]] == ['bundle "count": capacity 4 -> 5', ""]
        assert began < now["at"] - now["incidents"][-1]["latest_ago"] < time.time()

        await broker.restart()
        assert "took back 2 of the 2 episodes that were open" in await printed(stack, broker)
        stack.switch("hold-tool", on=False)
        replied.set()


async def test_rollouts_of_no_bundle_and_those_that_a_restart_has_lost_are_counted(stack, session):
    broker = await broker_with_page(stack, "--no-journal")
    facade = await stack.facade(broker)
    forgotten = await Rollout(session, facade).seed()
    await broker.restart(f"--web={broker.page.split('/')[2]}")
    await forgotten.call("increment")
    for _ in range(2):
        assert (await forgotten.verify())["failure_kind"] == Kind.LOST
    async with Client(broker.address) as client, client.play("wrokshop", "all") as episode:
        await episode.verify()

    async def counted():
        scraped = await scrape(session, broker.page)
        counts = [scraped("episode_broker_stray_masked_total", kind=kind) for kind in (Kind.LOST, Kind.BAD_ROW)]
        return counts if all(counts) else None

    assert await until(counted) == [1, 1]
    assert (await printed(stack, broker)).startswith("Masked outside any bundle: 2 episodes")


async def test_an_export_is_not_counted_and_a_job_of_its_name_is(stack):
    broker = await stack.broker()
    code, output = await stack.run("gym-facade", "export", "Counting", stack.folder, f"--broker={broker.address}")
    assert code == 0, output
    await until_usage(broker, held_slots=0)
    [bundle] = (await status(broker))["bundles"]
    assert len(stack.events("start")) >= counting.TASKS
    assert (bundle["jobs"], bundle["usage"]["masked"], bundle["condition"]) == ([], [], "healthy")
    async with running(broker, 1, job="export") as replied:
        replied.set()
    await until_usage(broker, scored=1)


async def test_advice_names_the_slots_of_a_hand_started_worker_and_the_capacity_of_a_bundles_table(stack):
    broker = await stack.broker(config_for(stack, "count", "workers = 0\ncapacity = 2"), "--capacity=9", source=None)
    stack.worker(broker, "--slots=1")
    async with running(broker, 4) as replied:
        assert (await until_advised(broker, "Too few slots")).endswith("with a higher --slots.")
        stack.worker(broker, "--slots=4")

        async def names_the_table():
            return "Raise capacity in the config's [bundles.count] table (now 2)." in await advice(broker)

        await until(names_the_table)
        replied.set()
