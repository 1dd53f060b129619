import asyncio
import contextlib
import os
import signal

import pytest

from broker.episodes import Kind
from tests.counting import SOURCE
from tests.stack import Rollout, assert_masked, is_running, status, until, until_usage, workers


def leftovers(stack):
    processes = [int(words[2]) for words in stack.events("process") if is_running(int(words[2]))]
    return processes + list(stack.folder.rglob("owner.json"))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_worker_that_dies_or_freezes_is_reaped_and_replaced(stack, session, fault):
    stack.switch("sandbox")
    broker = await stack.broker("--worker-timeout=4")
    facade = await stack.facade(broker)
    rollout = await Rollout(session, facade).seed()
    await rollout.call("increment")
    [old], [[_, _, sandbox]] = await workers(broker), stack.events("process")
    os.kill(old["pid"], fault)
    assert_masked(await rollout.verify(), Kind.LOST, old["id"])
    assert (await Rollout(session, facade).count_to(1))["reward"] == 1
    await until(lambda: not is_running(old["pid"]) and not is_running(int(sandbox)))
    await until(lambda: not list(stack.folder.rglob(old["id"])))
    assert len(stack.events("increment")) == 2, "without --replay no call is repeated"


async def test_a_frozen_worker_gets_no_new_work_and_keeps_its_own_if_it_wakes_in_time(stack, session):
    broker = await stack.broker("--workers=2", "--worker-timeout=60")
    facade = await stack.facade(broker)
    rollout = await Rollout(session, facade).seed()
    await rollout.call("increment")
    frozen = int(stack.events("start")[0][3])
    os.kill(frozen, signal.SIGSTOP)

    async def is_noticed():  # on a busy machine, the other may fall silent for a moment too
        return frozen in [worker["pid"] for worker in await workers(broker, "silent")]

    await until(is_noticed)
    await asyncio.gather(*(Rollout(session, facade).count_to(1) for _ in range(6)))
    os.kill(frozen, signal.SIGCONT)
    assert (await rollout.verify())["reward"] == 1


async def test_the_broker_ends_after_a_worker_that_it_had_given_up_has_woken(stack):
    broker = await stack.broker("--worker-timeout=4")
    [old] = await workers(broker)
    os.kill(old["pid"], signal.SIGSTOP)
    await until(lambda: "lost a worker" in broker.output)
    with contextlib.suppress(ProcessLookupError):  # on a busy host the broker has ended it by now
        os.kill(old["pid"], signal.SIGCONT)
    await until(lambda: workers(broker, "ready"))
    broker.signal(signal.SIGINT)
    assert await broker.ended() == 0
    assert not is_running(old["pid"])
    assert not leftovers(stack)


@pytest.mark.parametrize("hang", ["call", "score"])
async def test_a_tool_or_a_verifier_that_hangs_ends_at_call_timeout(stack, session, hang):
    broker = await stack.broker("--call-timeout=2")
    stack.switch(f"hold-{hang}")
    verdict = await Rollout(session, await stack.facade(broker)).count_to(1, **{"while": "hold-call"})
    assert_masked(verdict, Kind.CALL_TIMEOUT, "call-timeout (2 s)")
    await until_usage(broker, held_slots=0)
    assert len(stack.events("close")) == 1


async def test_a_crash_at_start_up_is_one_line(stack):
    stack.switch("crash-on-open")
    code, output = await stack.run("episode-broker", "serve", SOURCE, "--listen=127.0.0.1:0")
    assert (code, output.count("\n")) == (1, 1)
    assert output.startswith('error: bundle "Counting": its worker exited with status 7')


async def test_a_worker_whose_broker_died_before_telling_it_anything_ends_quietly(stack):
    assert await stack.run("python", "-m", "broker.workers.child") == (0, "")


async def test_rollouts_are_masked_while_no_worker_can_start_and_play_when_one_can(stack, session):
    broker = await stack.broker()
    facade = await stack.facade(broker)
    stack.switch("crash-on-open")
    os.kill((await workers(broker))[0]["pid"], signal.SIGKILL)
    await until(lambda: "lost a worker" in broker.output)
    assert_masked(await Rollout(session, facade).count_to(1), Kind.DEPLOY_FAILED, "status 7")
    stack.switch("crash-on-open", on=False)
    await until(lambda: workers(broker, "ready"))
    assert (await Rollout(session, facade).count_to(1))["reward"] == 1
    assert not (await status(broker))["bundles"][0]["failing"]


async def test_what_a_killed_broker_and_worker_left_is_reaped_at_the_next_start(stack, session):
    stack.switch("sandbox")
    broker = await stack.broker()
    rollout = await Rollout(session, await stack.facade(broker)).seed()
    await rollout.call("increment")
    [worker] = await workers(broker)
    await broker.kill()
    os.kill(worker["pid"], signal.SIGKILL)
    await until(lambda: not is_running(worker["pid"]))
    assert len(leftovers(stack)) == 2
    await broker.start("--workers=0").listening()
    assert not leftovers(stack)
    assert_masked(await rollout.verify(), Kind.LOST, "while the broker was away")


async def test_workers_clean_up_and_end_when_their_broker_does_not_come_back(stack, session):
    stack.switch("sandbox")
    broker = await stack.broker("--broker-timeout=2")
    await (await Rollout(session, await stack.facade(broker)).seed()).call("increment")
    [worker] = await workers(broker)
    await broker.kill()
    await until(lambda: not is_running(worker["pid"]))
    assert not leftovers(stack) and len(stack.events("close")) == 1


async def test_a_drain_admits_nothing_and_lets_open_episodes_finish(stack, session):
    stack.switch("sandbox")
    broker = await stack.broker("--capacity=1", "--drain-timeout=300")
    facade = await stack.facade(broker)
    playing, queued = [await Rollout(session, facade).seed() for _ in range(2)]
    said = await stack.run("episode-broker", "drain", f"--broker={broker.address}")
    assert said == (0, "draining, with 2 episodes open\n")
    await until(lambda: "draining" in broker.output)
    assert_masked(await Rollout(session, facade).count_to(1), Kind.SHUTDOWN, "shutting down")
    for rollout in (playing, queued):
        await rollout.call("increment")
        assert (await rollout.verify())["reward"] == 1
    assert await broker.ended() == 0
    assert not leftovers(stack)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_episodes_that_no_broker_will_take_back_are_masked_and_torn_down(stack, session, number):
    stack.switch("sandbox")
    stack.switch("hold-score")
    broker = await stack.broker(*(["--drain-timeout=1", "--no-journal"] if number == signal.SIGTERM else []))
    verdict = asyncio.create_task(Rollout(session, await stack.facade(broker)).count_to(1))
    await until(lambda: stack.events("score"))
    broker.signal(number)
    assert_masked(await verdict, Kind.SHUTDOWN, "shut down")
    assert await broker.ended() == 0
    assert not leftovers(stack) and len(stack.events("close")) == 1
