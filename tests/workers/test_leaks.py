"""A worker that is worn out takes no new episodes, finishes its own, and is replaced."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from broker.client import Client
from broker.episodes import EpisodeFailed, Kind
from broker.workers.process import leaks
from broker.workers.process.loop import Abandoned, WorkerLoop
from tests.stack import is_running, until, until_usage, workers
from tests.workers.ordinary import SOURCE
from tests.workers.plain_python import run


async def pid_of_a_new_episode(client):
    async with client.play(split="all") as episode:
        pid = int(await run(episode, "pid", where="thread"))
        assert (await episode.verify()).reward == 1
    return pid


async def hang_threads(client):
    async def hang():
        async with client.play(split="all") as episode:
            with contextlib.suppress(EpisodeFailed):
                await run(episode, "hang", where="thread")
            return (await episode.verify()).failure.kind

    assert await asyncio.gather(*(hang() for _ in range(6))) == [Kind.CALL_TIMEOUT] * 6
    await pid_of_a_new_episode(client)


async def leak_memory(client):
    async with client.play(split="all") as episode:
        await run(episode, "leak", 80)


async def leave_threads(client):
    async with client.play(split="all") as episode:
        await run(episode, "leave_threads", 2 * leaks.MAX_STRAY_THREADS)


@pytest.mark.parametrize(
    ("abuse", "limit", "cause"),
    [
        (hang_threads, "--call-timeout=2", "threads are stuck"),
        (leak_memory, "--max-memory-growth=64", "memory has grown"),
        (leave_threads, "--max-memory-growth=65536", "have not ended"),
    ],
)
async def test_a_successor_takes_new_episodes_while_the_worn_worker_finishes_its_own(stack, abuse, limit, cause):
    broker = await stack.broker(limit, source=SOURCE)
    async with Client(broker.address) as client, client.play(split="all") as open_episode:
        worn = int(await run(open_episode, "pid"))
        await abuse(client)
        await until(lambda: workers(broker, "draining"))

        assert await pid_of_a_new_episode(client) != worn
        assert int(await run(open_episode, "pid")) == worn
        assert (await open_episode.verify()).reward == 2
    await until(lambda: not is_running(worn))
    assert cause in broker.output and "lost a worker" not in broker.output


async def test_a_hand_started_worker_starts_afresh_although_its_sources_close_blocks(stack):
    broker = await stack.broker("--workers=0", source=SOURCE)
    worker = stack.worker(broker, "--slots=3")
    async with Client(broker.address) as client:
        async with client.play(split="all") as episode:
            await run(episode, "wander")
            [worn] = await workers(broker)
            hanging = asyncio.create_task(run(episode, "hang_in_own_pool"))
            await until(lambda: stack.events("hang"))
            hanging.cancel()

        async def successors():
            return [each for each in await workers(broker, "ready") if each["id"] != worn["id"]]

        [fresh] = await until(successors)
        assert (fresh["slots"], await pid_of_a_new_episode(client)) == (3, worker.pid)
    await until_usage(broker, held_slots=0)
    assert "an executor of the source's own" in worker.output
    assert [folder.name for folder in stack.folder.glob("state/*/workers-on-*/*")] == [fresh["id"]]


@pytest.mark.parametrize(
    ("ages", "cause"),
    [([1] * 50, ""), ([10] * 3, ""), ([10] * 4, "4 threads are stuck"), ([61], "a thread has been stuck for 60 s")],
)
def test_threads_wear_a_worker_out_by_their_number_or_their_age(monkeypatch, ages, cause):
    class Loop:
        thread_count = 0

        def __init__(self):
            self.abandoned = {object(): Abandoned(-age, is_in_own_pool=False) for age in ages}

    monkeypatch.setattr(leaks, "time", type("Clock", (), {"monotonic": staticmethod(lambda: 0)}))
    assert leaks.LeakWatch(Loop(), None).cause(episodes=0) == cause


@pytest.mark.parametrize("is_own_pool", [False, True])
def test_work_counts_as_abandoned_from_its_callers_cancellation_until_it_ends(is_own_pool):
    started = threading.Event()
    released = threading.Event()

    def work():
        started.set()
        released.wait()

    with contextlib.closing(WorkerLoop()) as loop, ThreadPoolExecutor(1) as pool:
        result = loop.run_in_executor(pool if is_own_pool else None, work)
        started.wait()
        result.cancel()
        loop.run_until_complete(asyncio.wait([result]))
        abandoned = list(loop.abandoned.values())
        released.set()
        loop.run_until_complete(until(lambda: not loop.abandoned))
    assert [each.is_in_own_pool for each in abandoned] == [is_own_pool]


@pytest.mark.parametrize(
    ("given", "follows_host", "episodes", "is_worn"),
    [(None, False, 9, True), (None, True, 9, False), (None, True, 1, True), (1, True, 9, True)],
)
def test_the_memory_of_episodes_whose_number_follows_the_host_is_no_leak(
    monkeypatch, given, follows_host, episodes, is_worn
):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "16")
    memory = SimpleNamespace(rss=2**27)  # this process's own may shrink at any time, as earlier tests' garbage goes
    monkeypatch.setattr(leaks.psutil.Process, "memory_info", lambda _: memory)
    watch = leaks.LeakWatch(SimpleNamespace(thread_count=0, abandoned={}), given)
    memory.rss += 2**26
    assert bool(watch.cause(episodes, follows_host=follows_host)) == is_worn
