import asyncio

import psutil
import pytest

from broker.client import BrokerAbsent, Client, private_broker
from broker.episodes import BrokerError, EpisodeFailed, Kind, Task
from examples.ports import free_port
from tests.counting import SOURCE, TOOLS
from tests.stack import is_running, until, until_usage


async def test_an_episode_is_played_without_http(served):
    async with Client(served.broker.address) as client:
        name, catalog = await client.describe()
        assert (name, catalog.tasks[3].task_id) == ("Counting", "count-3")
        async with client.play(name, "all", 3, task_id="count-3") as episode:
            assert await episode.tools() == list(TOOLS)
            assert (await episode.call("increment")).text == "1"
            assert (await episode.call("no such tool")).is_error
            assert (await episode.verify("Done.")).reward == 1.03


async def test_a_failure_is_raised_by_a_call_and_returned_by_verify(served):
    async with Client(served.broker.address) as client, client.play("", "all", 99) as episode:
        with pytest.raises(EpisodeFailed, match="no index 99"):
            await episode.call("increment")
        assert (await episode.verify()).failure.kind == Kind.BAD_ROW


async def test_leaving_the_block_gives_the_slot_back(served):
    async with Client(served.broker.address) as client, client.play("", "all", 0) as episode:
        await episode.call("increment")
    await until_usage(served.broker, held_slots=0)


async def test_the_client_warms_chosen_tasks(served):
    async with Client(served.broker.address) as client:
        assert await client.warm(tasks=[Task("eval", 2)]) == 1
        await until_usage(served.broker, warm=1)
        async with client.play("", "eval", 2):
            await until_usage(served.broker, warm=0, active=1)


async def test_an_absent_broker_is_named():
    address = f"127.0.0.1:{free_port()}"
    async with Client(address, timeout=0.2) as client:
        with pytest.raises(BrokerAbsent, match=address):
            await client.status()
        async with client.play("", "all", 0) as episode:
            assert (await episode.verify()).failure.kind == Kind.BROKER_UNREACHABLE


def test_a_private_broker_that_cannot_start_raises_its_cause():
    with pytest.raises(BrokerError, match="no Python module"), private_broker("python:no_such_module:x"):
        pass


async def test_a_private_broker_ends_when_its_owner_is_killed(stack):
    program = f"import signal, broker.client\nwith broker.client.private_broker({SOURCE!r}) as address:\n"
    owner = await stack.start("python", "-uc", program + " print('listening on', address); signal.pause()").listening()
    family = [process.pid for process in psutil.Process(owner.pid).children(recursive=True)]
    assert len(family) == 2
    await owner.kill()
    await until(lambda: not any(map(is_running, family)))


@pytest.mark.parametrize("asked_again", [False, True])
async def test_a_call_that_its_caller_gave_up_on_masks_the_episode_unless_it_is_made_again(served, asked_again):
    served.stack.switch("hold-deploy")
    async with Client(served.broker.address) as client, client.play("", "all", 0) as episode:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(episode.call("increment"), 0.1)
        await client.episode("0" * 32).close()  # so the broker has heard
        served.stack.switch("hold-deploy", on=False)
        if asked_again:
            await episode.call("increment")
        verdict = await episode.verify()
    assert (verdict.reward, verdict.failure and verdict.failure.kind) == (
        (1, None) if asked_again else (0, Kind.CALL_TIMEOUT)
    )
