"""`--sandbox fork` on the ledger: what an environment's start costs, and many episodes open at once."""

import asyncio
import contextlib
import dataclasses
import statistics
import subprocess
import time
from functools import partial

import aiohttp
import psutil
import pytest

from bench.family import measure_whole, watching
from bench.ledger import LEDGER, command_of, play_task
from bench.load import together
from bench.meter import anonymous_megabytes, until_quiet
from broker.client import Client
from broker.sandbox.fork.template import open_template
from broker.sandbox.options import SandboxOptions
from broker.sandbox.uplink import barred_addresses
from examples.ports import free_port
from tests.stack import PATIENCE, gym_session


async def start_interpreter(image, bytecode, running):
    port = free_port()
    command = command_of(image, bytecode)
    process = subprocess.Popen(
        command["arguments"],
        cwd=command["folder"],
        env=command["variables"] | {"MCP_PORT": str(port)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    running.callback(process.wait)
    running.callback(process.kill)
    return f"http://127.0.0.1:{port}"


async def start_fork(template, running):
    server = await template.start()
    running.push_async_callback(server.stop)
    return server.url


async def card_of(session, url):
    async with asyncio.timeout(PATIENCE):
        while True:
            try:
                async with session.get(f"{url}/.well-known/agent-env.json") as reply:
                    return await reply.json()
            except aiohttp.ClientConnectorError:
                await asyncio.sleep(0.002)


async def starts(start, count):
    """One after another. All live on until their clocks have been read, and the asking for a card is not counted."""
    seconds = []
    own_cpu = 0
    with watching(child.pid for child in psutil.Process().children()) as family:
        async with contextlib.AsyncExitStack() as running, gym_session() as session:
            cpu_before = await until_quiet(family.cpu)
            memory_before = anonymous_megabytes()
            for _ in range(count):
                began = time.perf_counter()
                own_before = time.process_time()
                url = await start(running)
                own_cpu += time.process_time() - own_before
                card = await card_of(session, url)
                seconds.append(time.perf_counter() - began)
                assert card["name"] == "ledger", card
            return {
                "count": count,
                "ready_ms": 1000 * statistics.mean(seconds),
                "ready_cpu_ms": 1000 * (await until_quiet(family.cpu) - cpu_before + own_cpu) / count,
                "episode_mb": (anonymous_megabytes() - memory_before) / count,
            }


@pytest.fixture(scope="module")
def trial(trial):
    """On asyncio's own loop, as in a worker, since uvloop's subprocesses differ."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield dataclasses.replace(trial, runner=runner)


@pytest.fixture
def template(trial, ledger_image, tmp_path):
    opened = contextlib.AsyncExitStack()
    barred = trial.runner.run(barred_addresses(SandboxOptions(), "localhost"))
    yield trial.runner.run(opened.enter_async_context(open_template(ledger_image, {}, tmp_path / "template", barred)))
    trial.runner.run(opened.aclose())


def test_fork_start(trial, benchmark, ledger_image, template, tmp_path):
    assert not template.afresh, f"the ledger is not forked: {template.afresh}"

    async def warmed_up(start, count):
        await starts(start, 1)
        return partial(starts, start, count)

    entrants = {
        **trial.start(
            interpreter=partial(warmed_up, partial(start_interpreter, ledger_image, tmp_path), trial.size(8, 2))
        ),
        **trial.start(fork=partial(warmed_up, partial(start_fork, template), trial.size(64, 8))),
    }
    trial.compare(benchmark, entrants, lambda play: play())


async def all_open(contender, count):
    """Each episode waits after its first answer until all have had theirs."""
    figures = {}
    barrier = asyncio.Barrier(count)
    memory_before = anonymous_megabytes()

    async def while_open():
        if await barrier.wait() == 0:
            figures["episode_mb"] = (anonymous_megabytes() - memory_before) / count
            (bundle,) = (await Client(contender.broker).status())["bundles"]
            figures["open_at_once"] = bundle["usage"]["slots"]["active"]
        await barrier.wait()

    async with gym_session() as session:
        load = together(play_task(session, contender, number, while_open=while_open) for number in range(count))
        return await measure_whole(contender.meter, load) | figures


@pytest.mark.usefixtures("ledger_image")
def test_fork_open(trial, benchmark, arena):
    count = trial.size(512, 16)
    started = trial.start(fork=partial(arena.ours, count, "--sandbox=fork", source=str(LEDGER)))
    trial.runner.run(all_open(started["fork"], 8))
    trial.compare(benchmark, started, partial(all_open, count=count))
