"""A planned restart, in real processes."""

import asyncio
import signal

import pytest

from broker.episodes import Kind
from examples.ports import free_port
from tests.counting import SOURCE, reward_for, row
from tests.releases import RELEASES, Release
from tests.stack import Rollout, assert_masked, is_running, until, until_usage, usage, workers


async def under_load(stack, session, facade, broker, restart):
    """Restarts the broker with 1,000 rollouts queued and more arriving, and checks every one."""
    stack.switch("hold-score")
    rollouts = []

    def launch():
        index = len(rollouts) % 32
        rollouts.append(asyncio.create_task(Rollout(session, facade, row(index)).count_to(3)))

    async def keep_launching():
        while True:
            launch()
            await asyncio.sleep(0.01)

    async def has_a_long_queue():
        return (await usage(broker))["queued"] >= 1000

    for _ in range(1200):
        launch()
    await until(has_a_long_queue)
    stream = asyncio.create_task(keep_launching())
    stack.switch("hold-score", on=False)
    await until(lambda: len(stack.events("close")) > 32)
    await restart()
    stream.cancel()

    verdicts = await asyncio.gather(*rollouts)
    assert [each["failure_reason"] for each in verdicts if each["mask_sample"]] == []
    assert [each["reward"] for each in verdicts] == [reward_for(n % 32, 3) for n in range(len(verdicts))]
    assert len(stack.events("increment")) == 3 * len(verdicts)


async def until_only_new_workers_are_left(broker, old):
    await until(lambda: not any(map(is_running, old)), "the old workers to end")
    await until_usage(broker, held_slots=0)
    assert len(await workers(broker, "ready")) == len(old)


async def test_a_hand_over_masks_nothing_without_replay_and_the_old_workers_are_replaced(stack, session):
    broker = await stack.broker("--hand-over", "--capacity=32", "--workers=2")
    facade = await stack.facade(broker, "--max-held=0")
    old = [worker["pid"] for worker in await workers(broker)]

    async def restart():
        broker.signal(signal.SIGTERM)
        assert await broker.ended() == 0
        assert "open episodes to the next broker" in broker.output and all(map(is_running, old))
        await broker.start().listening()

    await under_load(stack, session, facade, broker, restart)
    await until_only_new_workers_are_left(broker, old)
    assert stack.most_at_once() == 32


@pytest.mark.parametrize("commit", RELEASES)
async def test_a_released_broker_that_is_killed_and_replaced_masks_nothing(stack, session, commit):
    release = Release(commit, stack.folder / "released")
    serve = ["episode-broker", "serve", SOURCE, f"--listen=127.0.0.1:{free_port()}", "--capacity=32"]
    broker = await release.start(stack, *serve).listening()
    facade = await stack.facade(broker, "--max-held=0")
    old = [worker["pid"] for worker in await workers(broker)]

    async def restart():
        await broker.kill()
        await stack.start(*serve, "--hand-over").listening()

    await under_load(stack, session, facade, broker, restart)
    await until_only_new_workers_are_left(broker, old)


async def test_episodes_outlast_an_upgrade_that_cannot_start_and_a_drain_still_ends_everything(stack, session):
    broker = await stack.broker("--hand-over", "--capacity=2")
    facade = await stack.facade(broker)
    kept, drained = [await Rollout(session, facade, row(5)).seed() for _ in range(2)]
    await kept.call("increment")
    broker.signal(signal.SIGTERM)
    await broker.ended()

    assert await broker.start(f"--web={facade.url.removeprefix('http://')}").ended() == 1  # a port that is taken
    await broker.start().listening()
    assert await kept.call("increment") == "2"
    assert (await kept.verify())["reward"] == reward_for(5, 2)

    await drained.call("increment")
    pids = [worker["pid"] for worker in await workers(broker)]
    await stack.run("episode-broker", "drain", f"--broker={broker.address}", "--timeout=0")
    await broker.ended()
    assert not any(map(is_running, pids))
    await broker.start().listening()
    assert_masked(await drained.verify(), Kind.SHUTDOWN, "shut down")
