"""The broker without HTTP in front: many connections, where it saturates, and a restart on a long journal."""

import asyncio
import contextlib
import signal
import time
from functools import partial

import psutil
import pytest

from bench.contenders import TALLY, broker_meter, until_slots
from bench.load import WrongReward, check_reward, repeat, together
from bench.servers.crowd import HOSTS
from bench.servers.tally import TASKS, TOOL, reward_for
from bench.transcripts import CALLS
from broker.client import Client
from tests.stack import until

CROWD_PROCESSES = 2


async def finish(episode, number, calls):
    verdict = await episode.verify()
    if verdict.failure:
        raise WrongReward(f"an episode was masked: {verdict.failure}")
    check_reward(verdict.reward, reward_for(number % TASKS, calls))


async def rollout(client, number, calls):
    async with client.play(split="instant", index=number % TASKS) as episode:
        for _ in range(calls):
            await episode.call(TOOL)
        await finish(episode, number, calls)


async def rollouts(meter, clients, seconds):
    return await meter.measure(repeat(lambda number: rollout(clients[number], number, CALLS), len(clients), seconds))


async def calls(meter, clients, seconds):
    async with contextlib.AsyncExitStack() as opened:
        episodes = [
            await opened.enter_async_context(client.play(split="instant", index=number % TASKS))
            for number, client in enumerate(clients)
        ]
        made = [0] * len(episodes)

        async def call(number):
            await episodes[number].call(TOOL)
            made[number] += 1

        figures = await meter.measure(repeat(call, len(episodes), seconds))
        await together(finish(episode, number, made[number]) for number, episode in enumerate(episodes))
    return figures


@pytest.fixture(scope="module")
def fleets(trial, shared_arena):
    """A broker, and its numbers of clients and players. Spread thin, a load leaves the streams nothing to batch."""
    stack, clients, players = shared_arena.stack, trial.size(64, 4), trial.size(256, 16)
    slots = 16 * players

    async def few():
        return await stack.broker(f"--capacity={slots}", source=TALLY), 1, players

    async def crowd(workers):
        broker = await stack.broker("--workers=0", source=TALLY)
        for _ in range(CROWD_PROCESSES):
            share = workers // CROWD_PROCESSES, slots // workers
            stack.start("python", "-m", "bench.servers.crowd", broker.address, *share)
        await until_slots(broker, slots)
        return broker, clients, players

    started = trial.start(
        few_connections=few, many_connections=partial(crowd, players), host_links=partial(crowd, HOSTS)
    )
    return started | {"busy_connections": (started["many_connections"][0], clients, slots)}


@pytest.mark.parametrize("load", [calls, rollouts], ids=["call", "rollout"])
def test_saturation(trial, benchmark, fleets, load):
    async def play(fleet):
        broker, count, players = fleet
        async with contextlib.AsyncExitStack() as connected:
            clients = [await connected.enter_async_context(Client(broker.address)) for _ in range(count)]
            await until(lambda: all(client.connected for client in clients), "every client to connect")
            sockets = [found for found in psutil.Process(broker.pid).net_connections("tcp") if found.raddr]
            figures = await load(await broker_meter(broker), clients * (players // count), trial.size(1, 0.2))
        return figures | {"tcp_connections": len(sockets), "ceiling_per_second": 1000 / figures["broker_cpu_ms"]}

    trial.compare(benchmark, fleets, play)


def test_restart(trial, benchmark, arena):
    async def stop(broker):
        broker.signal(signal.SIGTERM)
        await broker.ended()

    async def stopped_after(name, episodes):
        folder, numbers = arena.stack.folder / name, iter(range(episodes))
        broker = await arena.stack.broker("--capacity=2048", f"--state-dir={folder}", source=TALLY)

        async def player(client):
            for number in numbers:
                await rollout(client, number, calls=1)

        async with Client(broker.address) as client:
            await asyncio.gather(*(player(client) for _ in range(1024)))
        await stop(broker)
        return broker, {"count": episodes, "journal_mb": sum(f.stat().st_size for f in folder.glob("journal*")) / 1e6}

    async def play(entrant):
        broker, figures = entrant
        began = time.perf_counter()
        await broker.start().listening()
        async with Client(broker.address) as client, client.play(split="instant") as episode:
            await finish(episode, 0, 0)
        seconds = time.perf_counter() - began
        await stop(broker)
        return figures | {"seconds": seconds}

    brokers = trial.start(
        empty_journal=partial(stopped_after, "empty", 0),
        long_journal=partial(stopped_after, "long", trial.size(100_000, 1000)),
    )
    trial.compare(benchmark, brokers, play)
