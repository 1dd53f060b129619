"""A source's code behaves in a worker as in a plain Python process, and what it raises costs one episode."""

import asyncio
import contextlib
import signal
import subprocess

import pytest

from broker.client import Client
from broker.episodes import EpisodeFailed, Kind
from examples.ports import free_port
from tests.stack import BIN, PATIENCE, ROOT, Stack, until, until_usage, workers
from tests.workers.ordinary import ERRORS, SOURCE
from tests.workers.plain_python import CASES, LOOP_CASES, assert_plain, run


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("ordinary"))
    try:
        yield asyncio.run(stack.broker("--capacity=128", "--outage-timeout=0", source=SOURCE))
    finally:
        stack.expected_error = "in throw"  # asyncio logs the error of a task that nobody awaits
        stack.close()


@pytest.fixture
async def client(shared):
    """A neighbour plays beside the test's own episodes, and must come to no harm."""
    async with Client(shared.address) as client, client.play(split="all") as neighbour:
        worker = await run(neighbour, "pid")
        yield client
        assert await run(neighbour, "pid") == worker
        assert (await neighbour.verify()).reward == 2
    await until_usage(shared, held_slots=0)
    assert [each["health"] for each in await workers(shared)] == ["ready"]


async def verdict_after_raising(client, name, where):
    async with asyncio.timeout(PATIENCE), client.play(split="all") as episode:
        with contextlib.suppress(EpisodeFailed):
            await episode.call("raise", {"name": name, "where": where})
        return await episode.verify()


@contextlib.asynccontextmanager
async def with_a_reader(command, stack):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes, env=stack.environment, cwd=ROOT, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def named(error):
    return "SystemExit: 3" if error == "BaseExceptionGroup" else error


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, [*case[:2], *case[2]])))
async def test_children_and_signals_behave_as_in_plain_python(client, case):
    await assert_plain(client, [case])


async def test_they_do_in_a_hand_started_worker_too_and_no_fork_closes_an_episode(stack):
    broker = await stack.broker("--workers=0", source=SOURCE)
    stack.worker(broker, env={"GRPC_ENABLE_FORK_SUPPORT": "1"})
    async with Client(broker.address) as client:
        await assert_plain(client, LOOP_CASES)
    await until_usage(broker, held_slots=0)
    assert len(stack.events("close")) == 1


async def test_every_slot_has_a_thread(client):
    async def meet():
        async with client.play(split="all") as episode:
            await run(episode, "meet", where="thread")
            return (await episode.verify()).reward

    async with asyncio.timeout(PATIENCE):
        assert await asyncio.gather(*(meet() for _ in range(64))) == [1] * 64


@pytest.mark.parametrize("where", ["call", "thread", "task", "score"])
@pytest.mark.parametrize("error", ERRORS)
async def test_what_is_no_exception_masks_its_own_episode(client, error, where):
    failure = (await verdict_after_raising(client, error, where)).failure
    kind, what = (Kind.SCORING_FAILED, "scoring") if where == "score" else (Kind.ENVIRONMENT_ERROR, "a tool call")
    assert (failure.kind, failure.reason) == (kind, f"{what} raised {named(error)}")


@pytest.mark.parametrize(
    ("error", "where"),
    [("SystemExit", "background"), ("KeyboardInterrupt", "callback"), ("CancelledError", "own task")],
)
async def test_an_exit_between_calls_masks_the_episode_that_arranged_it(client, error, where):
    failure = (await verdict_after_raising(client, error, where)).failure
    assert (failure.kind, failure.reason) == (Kind.ENVIRONMENT_ERROR, f"the episode's background work raised {error}")


@pytest.mark.parametrize("error", ERRORS)
async def test_a_close_that_raises_changes_no_reward_and_is_logged(shared, client, error):
    assert (await verdict_after_raising(client, error, "close")).reward == 1
    await until(lambda: f"an episode's close raised {named(error)}\n" in shared.output)


@pytest.mark.parametrize("error", ["SystemExit", "CancelledError"])
async def test_a_deploy_that_raises_masks_its_own_episode(client, error):
    async with client.play(split="all", index=1 + ERRORS.index(error)) as episode:
        failure = (await episode.verify()).failure
    assert failure.kind == Kind.DEPLOY_FAILED and f"the deploy raised {error}" in failure.reason


async def test_output_arrives_while_it_has_a_reader_and_has_no_effect_afterwards(stack):
    address = f"127.0.0.1:{free_port()}"
    command = [BIN / "episode-broker", "serve", SOURCE, f"--listen={address}"]
    async with Client(address) as client, with_a_reader(command, stack) as first:
        assert "listening" in await asyncio.to_thread(first.stdout.readline)
        async with client.play(split="all") as episode:
            assert await run(episode, "talk") == "0"
            heard = [await asyncio.to_thread(first.stdout.readline) for _ in range(5)]
            assert heard == ["out\n", "err\n", "raw\n", "child\n", "child\n"]

            first.kill()
            first.wait()
            first.stdout.close()
            await stack.start(*command).listening()

            assert [await run(episode, "talk") for _ in range(3)] == ["0"] * 3
            assert (await episode.verify()).reward == 4


async def test_a_worker_ends_and_cleans_up_with_a_stuck_thread_and_in_another_directory(stack):
    broker = await stack.broker("--workers=0", source=SOURCE)
    worker = stack.worker(broker, "--state-dir=relative", cwd=stack.folder)
    async with Client(broker.address) as client, client.play(split="all") as episode:
        await run(episode, "wander")
        await run(episode, "leave_threads", 1)
        assert (await episode.verify()).reward == 2
    worker.signal(signal.SIGTERM)

    assert await worker.ended() == 0
    assert not list(stack.folder.glob("relative/*/*"))
