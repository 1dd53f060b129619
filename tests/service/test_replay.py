import asyncio
import contextlib
import os
import signal
import sqlite3

import pytest

from broker.episodes import Kind
from broker.journal.count import COUNT_NAME
from broker.wire import broker_pb2 as pb
from tests.counting import reward_for, row
from tests.proxy import Proxy
from tests.stack import Rollout, assert_masked, until, until_usage, workers


async def in_mid_play(stack, session, facade, count):
    """Rollouts that have each made two calls, of which half are in their third. Returns a future of their verdicts."""
    stack.switch("hold-call")
    go_on, paused = asyncio.Event(), []

    async def play(number):
        rollout = await Rollout(session, facade, row(number % 32), adopts=number % 4 < 2).seed()
        for step in range(1, 6):
            if step == 3 and number % 2:
                paused.append(number)
                await go_on.wait()
            assert await rollout.call("increment", {"while": "hold-call"} if step == 3 else {}) == str(step)
        return (await rollout.verify())["reward"]

    async def finish():
        stack.switch("hold-call", on=False)
        go_on.set()
        assert await rewards == [reward_for(number % 32, 5) for number in range(count)]

    rewards = asyncio.gather(*map(play, range(count)))
    await until(lambda: len(paused) == len(stack.events("waiting")) == count // 2)
    return finish


@pytest.mark.parametrize("victims", [["worker"], ["broker", "worker"]])
async def test_with_replay_a_kill_costs_no_rollout(stack, session, victims):
    broker = await stack.broker("--capacity=256", "--replay")
    finish = await in_mid_play(stack, session, await stack.facade(broker), 256)
    [worker] = await workers(broker)
    if "broker" in victims:
        await broker.kill()
    os.kill(worker["pid"], signal.SIGKILL)
    if "broker" in victims:
        await broker.start().listening()
    await finish()
    await until_usage(broker, held_slots=0, masked=[])
    assert len(stack.events("start")) == 512


async def test_without_replay_surviving_workers_carry_their_episodes_over_a_restart(stack, session):
    broker = await stack.broker("--capacity=64", f"--state-dir={stack.folder / 'kept'}")
    finish = await in_mid_play(stack, session, await stack.facade(broker), 64)
    await broker.kill()
    forget_calls(stack.folder / "kept")  # without replay, they are journaled after they are answered
    await broker.start().listening()
    await finish()
    assert (len(stack.events("start")), len(stack.events("increment"))) == (64, 64 * 5)


def forget_calls(folder):
    """Leaves the journal as if they had never been committed: with no gaps, and no count of them."""
    with contextlib.closing(sqlite3.connect(folder / "journal.sqlite")) as db, db:
        rows = db.execute("SELECT episode, mark, event FROM events ORDER BY seq").fetchall()
        kept = [each for each in rows if pb.Event.FromString(each[2]).WhichOneof("kind") not in ("called", "answered")]
        db.execute("DELETE FROM events")
        db.execute("DROP TABLE IF EXISTS texts")
        db.executemany("INSERT INTO events (episode, mark, event) VALUES (?, ?, ?)", kept)
    (folder / COUNT_NAME).unlink()


async def test_a_restart_keeps_verdicts_the_queues_order_and_a_verdict_in_the_making(stack, session):
    broker = await stack.broker("--capacity=1")
    facade = await stack.facade(broker)
    finished = Rollout(session, facade, row(20))
    verdict = await finished.count_to(2)
    stack.switch("hold-score")
    scoring = asyncio.create_task(Rollout(session, facade, row(21)).count_to(1))
    await until(lambda: len(stack.events("score")) == 2)
    queued = [await Rollout(session, facade, row(index)).seed() for index in range(8)]
    await broker.kill()
    stack.switch("hold-score", on=False)
    await broker.start().listening()
    assert await finished.verify() == verdict
    assert (await scoring)["reward"] == 1.21
    await asyncio.gather(*(rollout.verify() for rollout in reversed(queued)))
    assert [int(words[2]) for words in stack.events("start")] == [20, 21, *range(8)]
    assert len(stack.events("score")) == 10


async def test_a_verdict_that_comes_before_its_verify_is_resent_after_a_restart_is_kept(stack, session):
    broker = await stack.broker()
    async with Proxy(broker) as proxy:
        stack.switch("hold-score")
        scoring = asyncio.create_task(Rollout(session, await stack.facade(proxy)).count_to(1))
        await until(lambda: stack.events("score"))
        proxy.blackhole()
        await broker.restart()
        await until_usage(broker, active=1, idle=1)
        stack.switch("hold-score", on=False)
        assert (await Rollout(session, await stack.facade(broker)).count_to(1))["reward"] == 1
        proxy.blackhole(False)
        assert (await scoring)["reward"] == 1
    assert len(stack.events("score")) == 2


async def test_a_worker_that_comes_back_late_is_fenced(stack, session):
    broker = await stack.broker("--workers=0", "--replay", "--worker-timeout=3")
    facade = await stack.facade(broker)
    async with Proxy(broker) as proxy:
        stack.worker(proxy)
        rollout = await Rollout(session, facade).seed()
        await rollout.call("increment")
        proxy.blackhole()
        stack.worker(broker)
        assert await rollout.call("increment") == "2"
        proxy.cut()
        proxy.blackhole(False)
        stale = stack.events("start")[0][1]
        await until(lambda: ["close", stale] in stack.events("close"))
        assert (await rollout.verify())["reward"] == 2


async def test_an_episode_that_answers_differently_on_replay_is_masked_as_diverged(stack, session):
    broker = await stack.broker("--replay")
    rollout = await Rollout(session, await stack.facade(broker)).seed()
    await rollout.call("increment")
    await rollout.call("act", {"do": "random"})
    os.kill((await workers(broker))[0]["pid"], signal.SIGKILL)
    assert_masked(await rollout.verify(), Kind.DIVERGED, 'call 2 ("act")')
    assert not stack.events("score")


async def test_a_poisonous_episode_is_capped_and_its_neighbours_are_rescued(stack, session):
    broker = await stack.broker("--replay", "--replay-attempts=2", "--capacity=16")
    facade = await stack.facade(broker)
    finish = await in_mid_play(stack, session, facade, 8)  # half of them are at work at every crash
    poison = await Rollout(session, facade).seed()
    crash = asyncio.create_task(poison.call("act", {"do": "crash"}))
    await until(lambda: len(stack.events("crash")) >= 2)
    await asyncio.gather(finish(), crash)
    assert_masked(await poison.verify(), Kind.LOST, "It was lost again on each of")
    assert len(stack.events("crash")) <= 5


async def test_a_suspect_gets_a_worker_of_its_own_while_the_others_play_on(stack, session):
    broker = await stack.broker("--replay", "--replay-attempts=1")
    facade = await stack.facade(broker)
    stack.switch("hold-call")
    poison = await Rollout(session, facade).seed()
    crash = asyncio.create_task(poison.call("act", {"do": "crash", "while": "hold-call"}))
    await until(lambda: stack.events("waiting"))
    os.kill((await workers(broker))[0]["pid"], signal.SIGKILL)
    await until(lambda: len(stack.events("waiting")) == 2)

    neighbour = await Rollout(session, facade).seed()
    await neighbour.call("increment")
    stack.switch("hold-call", on=False)
    await crash
    assert_masked(await poison.verify(), Kind.LOST, "each of 1 replays")
    assert (await neighbour.verify())["reward"] == 1
    assert len(stack.events("increment")) == 1, "the neighbour was replayed"

    async def one_worker_is_left():
        return len(await workers(broker)) == 1

    await until(one_worker_is_left)


async def test_an_environment_that_is_lost_each_time_is_masked_in_the_end(stack, session):
    rollout = await Rollout(session, await stack.facade(await stack.broker("--replay"))).seed()
    await rollout.call("act", {"do": "lose"})
    assert_masked(await rollout.verify(), Kind.LOST, "process died")
    assert len(stack.events("start")) == 4
