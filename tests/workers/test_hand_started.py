"""`episode-broker worker`, against a broker that launches none of its own."""

import asyncio
import contextlib
import shutil
import signal
import socket
from collections import Counter

from broker.client import Client
from broker.episodes import Kind
from tests import counting
from tests.stack import is_running, status, until, until_usage


async def until_capacity(broker, slots):
    async def reached():
        return (await status(broker))["bundles"][0]["capacity"] == slots

    await until(reached, f"a capacity of {slots}")


async def deployed(episodes, client):
    episode = await episodes.enter_async_context(client.play(split="all"))
    await episode.call("increment")
    return episode


def folders(stack):
    return list(stack.folder.glob("state/episode-broker/workers-on-*/*"))


async def test_a_worker_adds_its_slots_and_on_sigterm_finishes_its_episodes_before_it_takes_them_away(stack):
    broker = await stack.broker("--workers=0")
    async with Client(broker.address) as client, contextlib.AsyncExitStack() as episodes:
        queued = await episodes.enter_async_context(client.play(split="all"))
        await until_usage(broker, queued=1)
        worker = stack.worker(broker, "--slots=3", "--drain-timeout=600")
        await queued.call("increment")
        await until_capacity(broker, 3)

        worker.signal(signal.SIGTERM)
        await until_capacity(broker, 1)
        await episodes.enter_async_context(client.play(split="all"))
        await queued.call("increment")

        assert (await queued.verify()).reward == 2
        assert await worker.ended() == 0
        await until_capacity(broker, 0)
        await until_usage(broker, queued=1)
    assert len(stack.events("start")) == len(stack.events("close")) == 1 and not folders(stack)


async def test_an_episode_that_outlasts_the_drain_is_masked_and_torn_down(stack):
    broker = await stack.broker("--workers=0")
    worker = stack.worker(broker, "--drain-timeout=0.1")
    async with Client(broker.address) as client, contextlib.AsyncExitStack() as episodes:
        episode = await deployed(episodes, client)
        worker.signal(signal.SIGTERM)

        assert await worker.ended() == 0
        assert (await episode.verify()).failure.kind == Kind.LOST
    assert len(stack.events("close")) == 1


async def test_a_killed_worker_loses_only_its_own_episodes_and_leaves_nothing_behind(stack):
    stack.switch("sandbox")
    broker = await stack.broker("--workers=0", "--worker-timeout=5")
    doomed = stack.worker(broker, "--slots=1")
    async with Client(broker.address) as client, contextlib.AsyncExitStack() as episodes:
        lost = await deployed(episodes, client)
        (folder,) = folders(stack)
        stack.worker(broker, "--slots=2")
        kept = await deployed(episodes, client)
        sandboxes = [int(pid) for _, _, pid in stack.events("process")]

        await doomed.kill()

        assert (await lost.verify()).failure.kind == Kind.LOST
        await until(lambda: not is_running(sandboxes[0]) and not folder.exists(), "the janitor")
        await until_capacity(broker, 2)
        assert is_running(sandboxes[1]) and (await kept.verify()).reward == 1


async def test_a_copy_elsewhere_is_taken_if_it_is_the_same_and_refused_by_name_if_it_differs(stack, tmp_path):
    for name, more in (("brokers", 0), ("same", 0), ("other", 1)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "rules.py").write_text(f"MORE = {more}")
        shutil.copy(counting.__file__, tmp_path / name / ("mine.py" if name == "brokers" else "copied.py"))
    broker = await stack.broker("--workers=0", source="tally=python:mine:Counting", cwd=tmp_path / "brokers")
    stack.worker(broker, "python:copied:Counting", "--slots=2", cwd=tmp_path / "same")
    other = stack.worker(broker, "python:copied:Counting", "--slots=5", cwd=tmp_path / "other")

    assert await other.ended() == 1
    (line,) = other.output.splitlines()
    assert line.startswith('error: the copy of bundle "tally" on worker ') and f"({socket.gethostname()}) diff" in line
    await until_capacity(broker, 2)


async def test_an_episode_goes_to_the_worker_with_the_least_of_its_slots_in_use(stack):
    broker = await stack.broker("--workers=0")
    small, large = stack.worker(broker, "--slots=4"), stack.worker(broker, "--slots=12")
    await until_capacity(broker, 16)
    async with Client(broker.address) as client, contextlib.AsyncExitStack() as episodes:
        for _ in range(8):
            await deployed(episodes, client)

    assert Counter(int(words[3]) for words in stack.events("start")) == {small.pid: 2, large.pid: 6}


async def test_two_workers_on_one_host_share_its_cap_on_deploys(stack):
    broker = await stack.broker("--workers=0", "--max-deploys=3")
    workers = [stack.worker(broker, "--slots=4") for _ in range(2)]
    await until_capacity(broker, 8)
    stack.switch("hold-deploy")
    async with Client(broker.address) as client, contextlib.AsyncExitStack() as episodes:
        playing = asyncio.gather(*(deployed(episodes, client) for _ in range(8)))

        await until_usage(broker, starting=3, queued=5)
        await until(lambda: len(stack.events("start")) == 3)
        assert {int(words[3]) for words in stack.events("start")} == {worker.pid for worker in workers}
        stack.switch("hold-deploy", on=False)
        await playing
        await until_usage(broker, active=8)


async def test_an_absent_broker_is_one_line(stack):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        worker = stack.worker(address, "--broker-timeout=0.5")

        assert await worker.ended() == 1
    (line,) = worker.output.splitlines()
    assert line.startswith(f"error: no broker answers at {address}. Start one") and not folders(stack)
