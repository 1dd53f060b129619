"""An AgentEnv verifier behaves in a worker as in a plain Python process, and what it raises costs one episode."""

import asyncio

from broker.client import Client
from broker.episodes import Kind
from tests import bundles
from tests.stack import PATIENCE, until_usage, workers

VERIFIER = """
import asyncio, multiprocessing, os, sys, time

import httpx

def square(number):
    return number * number

def pools():
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(square, [2, 3]) == [4, 9]

def terminated():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start()
    child.terminate()
    child.join()
    assert child.exitcode == -15

def status_of_fork(error):
    child = os.fork()
    if child == 0:
        raise error
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

async def verify(mcp_url):
    async with httpx.AsyncClient() as client:
        count = (await client.get(mcp_url.removesuffix("/mcp") + "/count")).json()
    if count == 1:
        sys.exit(2)
    if count == 2:
        raise asyncio.CancelledError
    await asyncio.to_thread(pools)
    terminated()
    assert status_of_fork(SystemExit(3)) == 3
    assert status_of_fork(SystemExit()) == 0
    assert status_of_fork(ValueError("the answer is wrong")) == 1
    return [{"score": 1}]
"""


async def verdict_at(client, count):
    async with asyncio.timeout(PATIENCE), client.play(split="all") as episode:
        await episode.call("add", {"amount": count})
        return await episode.verify()


async def test_a_verifier_may_use_children_and_its_exit_masks_one_episode(stack):
    bundle = bundles.counter(stack.folder / "bundle")
    (bundle / "artifacts/reach-2/verify.py").write_text(VERIFIER)
    stack.expected_error = "in verify"
    broker = await stack.broker("--workers=1", source=bundle)
    [worker] = await workers(broker)

    async with Client(broker.address) as client:
        sound, exited, cancelled = await asyncio.gather(*(verdict_at(client, count) for count in range(3)))

    assert (sound.failure, sound.reward) == (None, 1)
    assert exited.failure.kind == cancelled.failure.kind == Kind.SCORING_FAILED
    assert "SystemExit: 2" in exited.failure.reason
    assert "CancelledError" in cancelled.failure.reason
    await until_usage(broker, held_slots=0)
    assert [each["id"] for each in await workers(broker, "ready")] == [worker["id"]]
    assert not list(stack.folder.rglob("verifier_*"))
