"""`--sandbox fork` on the ledger: what an environment's start costs, and many episodes open at once."""

import asyncio
import contextlib
import dataclasses
import json
import statistics
import subprocess
import time
from functools import partial

import aiohttp
import psutil
import pytest

from bench.family import measure_whole, watching
from bench.load import Rollout, check_reward, together
from bench.meter import anonymous_megabytes, until_quiet
from bench.transcripts import response, row
from broker.client import Client
from broker.fork.build import build_image
from broker.fork.template import open_template
from examples.ledger_policy import next_action
from examples.policy import Call, Step
from tests.stack import PATIENCE, gym_session
from tests.upstreams import ROOT, free_port

LEDGER = ROOT / "examples/ledger"
TASKS = sorted(LEDGER.glob("tasks/*.json"))
TOOLS = ["view", "settle", "reopen", "end_turn"]


async def start_interpreter(image, bytecode, running):
    """The image's command and nothing else: no namespaces, and its bytecode cached."""
    port = free_port()
    variables = {"MCP_HOST": "127.0.0.1", "MCP_PORT": str(port), "PYTHONPYCACHEPREFIX": str(bytecode)}
    process = subprocess.Popen(
        [image.python, *image.arguments],
        cwd=image.files / image.workdir.lstrip("/"),
        env={**image.variables, **variables},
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


@pytest.fixture(scope="module")
def image(trial):
    return trial.runner.run(build_image(LEDGER / "envs/ledger"))


@pytest.fixture
def template(trial, image, tmp_path):
    opened = contextlib.AsyncExitStack()
    yield trial.runner.run(opened.enter_async_context(open_template(image, {}, tmp_path / "template")))
    trial.runner.run(opened.aclose())


def test_fork_start(trial, benchmark, image, template, tmp_path):
    assert not template.afresh, f"the ledger is not forked: {template.afresh}"

    async def warmed_up(start, count):
        await starts(start, 1)
        return partial(starts, start, count)

    entrants = {
        **trial.start(interpreter=partial(warmed_up, partial(start_interpreter, image, tmp_path), trial.size(8, 2))),
        **trial.start(fork=partial(warmed_up, partial(start_fork, template), trial.size(64, 8))),
    }
    trial.compare(benchmark, entrants, lambda play: play())


def true_reward(task):
    """What the policy earns on the books in the task's file, worked out with no server."""
    (books,) = (step["directives"][0]["args"] for step in json.loads(task.read_text()) if step["id"] == "load")
    history = [Step("view", {}, json.dumps(books))]
    while isinstance(action := next_action("", history), Call):
        history.append(Step(*action, ""))
    settled = sum(books["payments"][step.arguments["payment"]] for step in history[1:])
    return settled / sum(books["payments"].values())


async def play_task(session, contender, index, while_open):
    rollout = Rollout(session, contender, row("all", index, TASKS[index].stem, TOOLS))
    await rollout.seed()
    history = [Step("view", {}, (await rollout.post("view", {})).decode())]
    await while_open()
    while isinstance(action := next_action("", history), Call):
        history.append(Step(*action, (await rollout.post(*action)).decode()))
    verdict = await rollout.verify(response(action))
    check_reward(verdict["reward"], pytest.approx(true_reward(TASKS[index])))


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
        load = together(play_task(session, contender, number % len(TASKS), while_open) for number in range(count))
        return await measure_whole(contender.meter, load) | figures


@pytest.mark.usefixtures("image")
def test_fork_open(trial, benchmark, arena):
    count = trial.size(512, 16)
    started = trial.start(fork=partial(arena.ours, count, "--sandbox=fork", source=str(LEDGER)))
    trial.runner.run(all_open(started["fork"], 8))
    trial.compare(benchmark, started, partial(all_open, count=count))
