"""A pool with no settings. Every round has a new broker, which knows nothing of the episodes."""

import asyncio
import contextlib
import itertools
import time

import pytest

from bench.contenders import Arena
from bench.ledger import LEDGER, play_task
from bench.load import check_reward, together
from bench.meter import anonymous_megabytes
from broker.client import Client
from tests.counting import reward_for
from tests.stack import gym_session, usage

TUNED = {"capacity_1024": ["--capacity=1024"]}
ALLOWANCE_MIB = 4096
EPISODE_MIB = 200


@pytest.fixture
def new_arena(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def make():
        (folder := next(folders)).mkdir()
        return contextlib.closing(Arena(folder))

    return make


async def highest(read, interval, during):
    """Of the readings while `during` runs."""
    running = asyncio.ensure_future(during)
    readings = []
    while not running.done():
        readings.append(await read())
        await asyncio.wait([running], timeout=interval)
    running.result()
    return max(readings)


@pytest.mark.usefixtures("ledger_image")
def test_sized_step(trial, benchmark, new_arena):
    count, turn = trial.size(1024, 16), trial.size(2, 0.1)

    async def play(flags):
        with new_arena() as arena:
            broker = await arena.stack.broker("--sandbox=fork", *flags, source=str(LEDGER))
            contender = await arena.facade(broker)

            async def held():
                return (await usage(broker))["held_slots"]

            async with gym_session() as session:
                began = time.perf_counter()
                step = together(play_task(session, contender, number, turn) for number in range(count))
                most = await highest(held, 2, step)
                return {"seconds": time.perf_counter() - began, "open_at_once": most, "count": count}

    trial.compare(benchmark, TUNED | {"no_settings": []}, play)


def test_large_episodes(trial, benchmark, new_arena):
    count = trial.size(64, 4)

    async def rollout(client):
        """It takes its memory only after the model's first turn."""
        async with client.play(split="all", index=1) as episode:
            await asyncio.sleep(1)
            await episode.call("act", {"do": "hoard", "megabytes": EPISODE_MIB, "where": "child"})
            await asyncio.sleep(1)
            verdict = await episode.verify()
        check_reward((verdict.failure, verdict.reward), (None, reward_for(1, 0)))

    async def play(_):
        before = anonymous_megabytes()

        async def used():
            return anonymous_megabytes() - before

        with new_arena() as arena:
            broker = await arena.stack.broker(env={"SLURM_MEM_PER_NODE": str(ALLOWANCE_MIB)})
            async with Client(broker.address) as client:
                peak = await highest(used, 0.02, together(rollout(client) for _ in range(count)))
            return {"peak_mb": peak, "open_at_once": arena.stack.most_at_once(), "count": count}

    trial.compare(benchmark, {"no_settings": None}, play)
