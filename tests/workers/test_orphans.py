"""A tool's children end with its worker, however they were started."""

import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from broker.client import Client
from broker.episodes import Output
from tests.counting import Count, Counting
from tests.stack import is_running, until, workers

SOURCE = "python:tests.workers.test_orphans:Spawning"
SLEEP = [shutil.which("sleep"), "600"]


class Spawning(Counting):
    async def start(self, task):
        return Spawn(self, task)


class Spawn(Count):
    async def call(self, tool, arguments):
        own_variables = subprocess.Popen(SLEEP, env={})
        own_session = subprocess.Popen(SLEEP, env={}, cwd="/", start_new_session=True)
        script = '"$@" >/dev/null & echo $!'
        daemon = subprocess.check_output(["/bin/sh", "-c", script, "sh", *SLEEP], env={}, start_new_session=True)
        return Output(json.dumps([own_variables.pid, own_session.pid, int(daemon)]))


@pytest.fixture
def spawn():
    """Has a tool start its children, and returns them. It ends those that the broker does not."""
    children = []

    async def spawn(broker):
        async with Client(broker.address) as client, client.play("", "all", 0) as episode:
            pids = json.loads((await episode.call("act", {})).text)
        children.extend(map(psutil.Process, pids))
        assert all(map(is_running, pids))
        return pids

    yield spawn
    for child in filter(psutil.Process.is_running, children):
        child.kill()


async def until_ended(pids):
    await until(lambda: not any(is_running(pid, "sleep") for pid in pids), "the children to end")


async def kill_worker(broker):
    [worker] = await workers(broker, "ready")
    os.kill(worker["pid"], signal.SIGKILL)
    await until(lambda: not is_running(worker["pid"]))


async def test_children_end_with_a_killed_worker_and_with_the_broker(stack, spawn):
    broker = await stack.broker(source=SOURCE)
    first = await spawn(broker)
    await kill_worker(broker)
    await until_ended(first)

    second = await spawn(broker)
    broker.signal(signal.SIGINT)
    assert await broker.ended() == 0
    assert not any(is_running(pid, "sleep") for pid in second)


async def test_the_next_broker_ends_what_a_killed_broker_and_worker_left_and_nothing_else(stack, spawn):
    broker = await stack.broker(source=SOURCE)
    neighbours = await spawn(await stack.broker(source=SOURCE))
    children = await spawn(broker)
    [worker] = await workers(broker)
    await broker.kill()
    os.kill(worker["pid"], signal.SIGKILL)
    await until(lambda: not is_running(worker["pid"]))
    await broker.start("--workers=0").listening()
    assert not any(is_running(pid, "sleep") for pid in children)
    assert all(map(is_running, neighbours))


async def test_children_end_with_a_killed_worker_that_was_started_by_hand(stack, spawn):
    broker = await stack.broker("--workers=0", source=SOURCE)
    stack.worker(broker)
    await until(lambda: workers(broker, "ready"))
    children = await spawn(broker)
    await kill_worker(broker)
    await until_ended(children)
