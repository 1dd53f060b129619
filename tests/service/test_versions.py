"""Bundles that are edited while they are served, with real processes."""

import asyncio
import json
import os
import signal
from pathlib import Path

import pytest

from broker.client import Client
from broker.episodes import BrokerError, Kind
from examples.ports import free_port
from tests import bundles, counting
from tests.counting import reward_for, row
from tests.stack import Rollout, is_running, status, until, workers

SOURCE = "python:edited:Counting"


def write_source(stack, bonus, more=""):
    code = Path(counting.__file__).read_text().replace("return count + index", f"return {bonus} + count + index")
    (stack.folder / "edited.py").write_text(code + more)


async def version_of(broker):
    return (await status(broker))["bundles"][0]["version"]


def snapshots(stack):
    return [path.name for path in stack.folder.glob("state/episode-broker/*/snapshots/*")]


async def outcome(rollout):
    await rollout.call("increment")
    reply = await rollout.verify()
    return reply["broker_version"], reply["reward"]


async def test_an_edit_reaches_no_worker_before_a_reload_and_no_open_episode_even_after_a_crash(stack, session):
    write_source(stack, 0)
    broker = await stack.broker("--capacity=2", "--replay", source=SOURCE, cwd=stack.folder)
    facade = await stack.facade(broker)
    client = Client(broker.address)
    old = await version_of(broker)
    assert await client.reload() == []
    before = [await Rollout(session, facade).seed() for _ in range(4)]
    await before[0].call("increment")

    write_source(stack, 100, "raise ValueError('half made')")
    os.kill((await workers(broker))[0]["pid"], signal.SIGKILL)
    assert await outcome(before[0]) == (old, 2)
    with pytest.raises(BrokerError, match="half made"):
        await client.reload()

    write_source(stack, 100)
    [change] = await client.reload()
    new = await version_of(broker)
    assert change == f'bundle "Counting": version {old} -> {new}; changed edited.py'
    assert change in broker.output
    after = await Rollout(session, facade).seed()
    _, shown = await stack.run("episode-broker", "status", f"--broker={broker.address}", env={"COLUMNS": "200"})
    assert f"version {new}, 3 still on {old}" in shown

    write_source(stack, 200)
    pids = {worker["pid"] for worker in await workers(broker)}
    await broker.restart()
    assert {worker["pid"] for worker in await until(lambda: both_ready(broker))} == pids
    assert [await outcome(each) for each in (*before[1:], after)] == [(old, 1)] * 3 + [(new, 101)]
    assert await outcome(await Rollout(session, facade).seed()) == (new, 101)
    await until(lambda: snapshots(stack) == [new] and sum(map(is_running, pids)) == 1, "the old version to go")
    _, listed = await stack.run("episode-broker", "episodes", "--json", f"--broker={broker.address}")
    assert [json.loads(line)["version"] for line in listed.splitlines()] == [old] * 4 + [new] * 2

    broker.signal(signal.SIGTERM)
    await broker.ended()
    await broker.start().listening()
    assert (await outcome(await Rollout(session, facade).seed()))[1] == 201


async def both_ready(broker):
    ready = await workers(broker, "ready")
    return ready if len(ready) == 2 else None


async def test_a_hand_started_worker_gets_each_version_from_the_broker_and_loses_no_rollout(stack, session):
    write_source(stack, 0)
    broker = await stack.broker("--workers=0", source=SOURCE, cwd=stack.folder)
    elsewhere = stack.folder / "elsewhere"
    elsewhere.mkdir()
    (elsewhere / "edited.py").write_text("raise ValueError('a stale copy')")
    worker = stack.worker(broker, cwd=elsewhere)
    facade = await stack.facade(broker)
    client = Client(broker.address)
    old = await version_of(broker)
    before = await Rollout(session, facade).seed()
    await before.call("increment")

    write_source(stack, 100, "raise ValueError('half made')")
    with pytest.raises(BrokerError, match="half made"):
        await client.reload()
    write_source(stack, 100)
    await client.reload()
    new = await version_of(broker)
    after = await Rollout(session, facade).seed()
    await after.call("increment")
    [temporary] = [each["pid"] for each in await workers(broker) if each["version"] == new]
    assert await outcome(before) == (old, 2)

    async def has_turned():
        found = {each["pid"]: (each["version"], each["health"]) for each in await workers(broker)}
        return found == {worker.pid: (new, "ready"), temporary: (new, "draining")}

    await until(has_turned)
    assert await outcome(after) == (new, 102)
    await until(lambda: not is_running(temporary))
    assert await outcome(await Rollout(session, facade).seed()) == (new, 101)


async def test_every_reward_is_right_for_its_version_while_a_verifier_and_a_task_change_under_load(stack, session):
    folder = bundles.counter(stack.folder / "counter")
    broker = await stack.broker("--sandbox=local", "--workers=1", "--capacity=2", source=folder)
    facade = await stack.facade(broker)
    client = Client(broker.address)
    old = await version_of(broker)
    replies = []
    enough = asyncio.Event()

    async def exported():
        _, catalog = await client.describe()
        tools = [{"type": "function", "name": name} for name in ("add", "complain", "die", "end_turn", "picture")]
        shared = {"responses_create_params": {"input": "Count.", "tools": tools}, "split": "all"}
        return [shared | {"index": task.index, "task_digest": task.digest} for task in catalog.tasks[:2]]

    async def play(task):
        rollout = await Rollout(session, facade, task).seed()
        await rollout.call("add", {"amount": 1})
        replies.append(await rollout.verify())
        return replies[-1]

    async def keep_playing(task):
        while not enough.is_set() and not (await play(task))["mask_sample"]:
            pass

    def outcomes():
        return {(each["broker_version"], each["index"], each["failure_kind"] or each["reward"]) for each in replies}

    to_2, to_3 = await exported()
    load = asyncio.gather(*map(keep_playing, [to_2, to_3, to_2]))
    await until(lambda: replies or load.done())
    verifier = folder / "artifacts/reach-2/verify.py"
    verifier.write_text(verifier.read_text().replace("target = 2", "target = 4"))
    bundles.edit_steps(folder, "to-3", count={"file_artifact_id": "reach-2"})
    [change] = await client.reload()
    new = await version_of(broker)
    assert change.endswith("changed artifacts/reach-2/verify.py, tasks/to-3.json")

    await until(lambda: len(outcomes()) >= 4 or load.done())
    enough.set()
    await load
    assert outcomes() == {(old, 0, 1 / 2), (old, 1, 1 / 3), (new, 0, 1 / 4), (new, 1, Kind.BAD_ROW)}
    _, changed = await exported()
    assert (await play(changed))["reward"] == 1 / 4


async def test_a_bundle_whose_server_is_down_stops_no_other_and_comes_up_with_its_server(stack, session):
    port = free_port()
    config = stack.folder / "broker.toml"
    away = f'[bundles.away]\nsource = "gym+http://127.0.0.1:{port}"\n'
    mistaken = '[bundles.mistaken]\nsource = "python:tests.counting:TASKS"\n'
    good = f'[bundles.good]\nsource = "{counting.SOURCE}"\n'
    for text, cause in [(away, "no Gym server answers"), (good + mistaken, "is not a source")]:
        config.write_text(text)
        code, output = await stack.run("episode-broker", "serve", f"--config={config}", "--listen=127.0.0.1:0")
        assert (code, cause in output) == (1, True), output

    config.write_text(good + away)
    broker = await stack.broker(f"--config={config}", source=None)
    facade = await stack.facade(broker, "--bundle=good")
    assert (await Rollout(session, facade, row(3)).count_to(2))["reward"] == reward_for(3, 2)
    assert "no Gym server answers" in (await status(broker))["bundles"][1]["failing"]

    stack.start("python", "-m", "http.server", "--bind=127.0.0.1", str(port), cwd=stack.counting)
    await until(lambda: both_ready(broker))


async def test_a_source_that_is_too_slow_to_open_names_the_flag(stack):
    write_source(stack, 0, "Counting.open = lambda _: asyncio.Event().wait()")
    flags = "--listen=127.0.0.1:0", "--deploy-timeout=2", "--worker-timeout=2"
    code, output = await stack.run("episode-broker", "serve", SOURCE, *flags, cwd=stack.folder)
    assert code == 1 and "took over 2 s. Raise --deploy-timeout." in output, output


SIGNALS_ITSELF_AFTER_ITS_LOOP = """
import threading

def signal_after(loop):
    while loop.is_running():
        time.sleep(0.001)
    os.kill(os.getpid(), {number})

async def close(self):
    threading.Thread(target=signal_after, args=[asyncio.get_running_loop()]).start()

Counting.close = close
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_a_worker_that_is_stopped_just_before_it_would_start_again_ends(stack, number):
    write_source(stack, 0, SIGNALS_ITSELF_AFTER_ITS_LOOP.format(number=int(number)))
    broker = await stack.broker("--workers=0", source=SOURCE, cwd=stack.folder)
    worker = stack.worker(broker, cwd=stack.folder)
    [first] = await until(lambda: workers(broker, "ready"))
    write_source(stack, 100)
    await Client(broker.address).reload()

    async def has_started_again():
        return any(each["pid"] == worker.pid and each["id"] != first["id"] for each in await workers(broker))

    await until(lambda: worker.popen.poll() is not None or has_started_again())
    assert worker.popen.poll() is not None
