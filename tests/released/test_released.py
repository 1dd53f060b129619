"""Each released commit's own processes, beside today's."""

import asyncio
from functools import partial

import pytest

from broker.episodes import Kind
from tests.counting import SOURCE, reward_for, row
from tests.releases import RELEASES, Release
from tests.stack import Rollout, assert_masked, free_port, until_usage


@pytest.fixture(params=RELEASES)
def start_released(request, stack):
    return partial(Release(request.param, stack.folder / "released").start, stack)


async def test_its_facade_and_its_worker_play_against_todays_broker(stack, session, start_released):
    broker = await stack.broker("--workers=0", "--capacity=64")
    start_released("episode-broker", "worker", f"--broker={broker.address}")
    facade = await start_released("gym-facade", "serve", f"--broker={broker.address}", "--port=0").listening()

    verdicts = await asyncio.gather(*(Rollout(session, facade, row(n % 32)).count_to(3) for n in range(1024)))
    assert [verdict["reward"] for verdict in verdicts] == [reward_for(n % 32, 3) for n in range(1024)]
    assert_masked(await Rollout(session, facade, row(99)).count_to(1), Kind.BAD_ROW, "99")

    broken, carried_over = [await Rollout(session, facade, row(5)).seed() for _ in range(2)]
    await broken.call("act", {"do": "raise"})
    await carried_over.call("increment")
    await broker.restart()
    assert await carried_over.call("increment") == "2"
    assert (await carried_over.verify())["reward"] == reward_for(5, 2)
    assert_masked(await broken.verify(), Kind.ENVIRONMENT_ERROR, "the environment broke")
    await until_usage(broker, held_slots=0)


@pytest.mark.parametrize("worker_survives", [True, False])
async def test_todays_broker_takes_over_its_journal_in_mid_play(stack, session, start_released, worker_survives):
    address = f"127.0.0.1:{free_port()}"
    serve = ["serve", SOURCE, f"--listen={address}", "--workers=0", "--capacity=1", "--replay", "--worker-timeout=3"]
    old_broker = await start_released("episode-broker", *serve).listening()
    old_worker = start_released("episode-broker", "worker", f"--broker={address}")
    facade = await stack.facade(address)
    finished = Rollout(session, facade, row(1))
    verdict = await finished.count_to(2)
    playing, queued = [await Rollout(session, facade, row(index)).seed() for index in (2, 3)]
    await playing.call("increment")

    await old_broker.kill()
    if not worker_survives:
        await old_worker.kill()
        stack.worker(address)
    broker = await stack.start("episode-broker", *serve).listening()

    assert await finished.verify() == verdict
    assert await playing.call("increment") == "2"
    assert (await playing.verify())["reward"] == reward_for(2, 2)
    assert (await queued.verify())["reward"] == reward_for(3, 0)
    await until_usage(broker, held_slots=0, masked=[])
