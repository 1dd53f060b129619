import asyncio
import contextlib
import json
from collections import Counter

import pytest

from broker.client import Client
from broker.episodes import Kind
from tests.counting import SOURCE, reward_for, row
from tests.proxy import Proxy
from tests.stack import Rollout, assert_masked, status, tune, until, until_usage, usage


async def play_all(session, facades, count, **arguments):
    rollouts = [Rollout(session, facades[number % len(facades)], row(number % 32)) for number in range(count)]
    verdicts = await asyncio.gather(*(rollout.count_to(2, **arguments) for rollout in rollouts))
    assert [verdict["reward"] for verdict in verdicts] == [reward_for(number % 32, 2) for number in range(count)]


async def test_every_rollout_is_scored_and_the_source_never_sees_more_than_its_capacity(stack, session):
    broker = await stack.broker("--capacity=64", "--workers=2")
    facades = await asyncio.gather(*(stack.facade(broker, "--max-held=0") for _ in range(4)))
    stack.switch("hold-score")
    played = asyncio.create_task(play_all(session, facades, 4096, sleep=0.01))
    await until(lambda: len(stack.events("start")) >= 64)
    stack.switch("hold-score", on=False)
    await played
    await until_usage(broker, scored=4096, held_slots=0)
    assert stack.most_at_once() == 64


@pytest.mark.parametrize("gyms_client", [1024], indirect=True)
async def test_gyms_limit_on_connections_does_not_deadlock(stack, gyms_client):
    facade = await stack.facade(await stack.broker("--capacity=64"))
    await play_all(gyms_client, [facade], 4096)
    assert facade.output.count("global_aiohttp_connector_limit_per_host") == 1
    assert len(stack.events("start")) == 4096


@pytest.mark.parametrize("gyms_client", [64], indirect=True)
async def test_held_seeds_do_not_deadlock_either(stack, gyms_client):
    facade = await stack.facade(await stack.broker("--capacity=8", "--max-queue=0"), "--max-held=32")
    await play_all(gyms_client, [facade], 256)
    assert len(stack.events("start")) == 256


async def test_an_episode_moves_between_facades_while_another_blocks(stack, session):
    broker = await stack.broker()
    first, second, third = await asyncio.gather(*(stack.facade(broker) for _ in range(3)))
    stack.switch("hold-call")
    blocked = asyncio.create_task(Rollout(session, second).count_to(1, **{"while": "hold-call"}))
    await until(lambda: stack.events("waiting"))
    rollout = await Rollout(session, first, row(3)).seed()
    assert await rollout.call("increment", url=second) == "1"
    assert (await rollout.verify(url=third))["reward"] == 1.03
    assert not blocked.done()
    stack.switch("hold-call", on=False)
    assert (await blocked)["reward"] == 1


async def test_a_facade_with_two_workers_loses_no_call(stack, session):
    facade = await stack.facade(await stack.broker("--capacity=64"), "--workers=2")
    await play_all(session, [facade], 500)


async def test_a_job_is_one_job_through_any_facade_and_gets_its_weight(stack, session):
    config = stack.folder / "broker.toml"
    config.write_text("capacity = 8\n[jobs.heavy]\nweight = 3\n")
    broker = await stack.broker(f"--config={config}")
    jobs = {"light": [1, 1], "heavy": [2]}  # the light job has two facades; each job plays its own task
    facades = [(await stack.facade(broker, f"--job={job}", "--max-held=0"), i) for job in jobs for i in jobs[job]]
    async with Client(broker.address, job="first") as first, contextlib.AsyncExitStack() as every_slot:
        for _ in range(8):
            await every_slot.enter_async_context(first.play("", "all", 0))
        await until(lambda: len(stack.events("start")) == 8)
        rollouts = [Rollout(session, facade, row(index)) for facade, index in facades for _ in range(500 * index)]
        await asyncio.gather(*(rollout.seed() for rollout in rollouts))
        await until_usage(broker, queued=2000)

    await until(lambda: len(stack.events("start")) == 16)
    assert Counter(words[2] for words in stack.events("start")[8:]) == {"1": 2, "2": 6}
    verdicts = await asyncio.gather(*(rollout.verify() for rollout in rollouts))
    assert not any(verdict["mask_sample"] for verdict in verdicts)


async def test_a_second_job_takes_the_next_free_slot_behind_two_thousand_rollouts(stack):
    broker = await stack.broker("--capacity=4")
    async with Client(broker.address, job="big") as big, Client(broker.address, job="small") as small:
        async with contextlib.AsyncExitStack() as open_episodes:
            episodes = [await open_episodes.enter_async_context(big.play("", "all", 1)) for _ in range(2004)]
            async with small.play("", "all", 2) as episode:
                await episodes[0].verify()
                assert (await episode.verify()).reward == 0.02
        assert [words[2] for words in stack.events("start")[:5]] == ["1", "1", "1", "1", "2"]


async def test_seeds_past_max_queue_are_held_and_masked_after_the_queue_timeout(stack, session):
    broker = await stack.tunable_broker("--capacity=1", "--max-queue=1")
    facade = await stack.facade(broker)
    playing, queued = [await Rollout(session, facade).seed() for _ in range(2)]
    held = asyncio.create_task(Rollout(session, facade).seed())
    await until_usage(broker, queued=2, held=1)
    await tune(broker, "queue-timeout = 0.1")
    for rollout in (queued, await held):
        assert_masked(await rollout.verify(), Kind.QUEUE_TIMEOUT, "queue-timeout (0.1 s)")
    assert (await playing.verify())["mask_sample"] is False


async def test_abandoned_slots_come_back_and_identical_seeds_are_separate_episodes(stack, session):
    broker = await stack.tunable_broker("--capacity=8")
    facade = await stack.facade(broker)
    abandoned = await asyncio.gather(*(Rollout(session, facade).seed() for _ in range(8)))
    await until(lambda: len(stack.events("start")) == 8)
    stack.switch("hold-call")
    async with Proxy(facade) as proxy:
        played = asyncio.create_task(play_all(session, [proxy], 8, **{"while": "hold-call"}))
        await until(lambda: proxy.requests == 16, "each one's seed and first call")
        await abandoned[0].call("read")  # so the facade has passed those on
        await tune(broker, "idle-timeout = 0.1")
        await until(lambda: len(stack.events("waiting")) == 8)
        await tune(broker)
        stack.switch("hold-call", on=False)
        await played
    assert_masked(await abandoned[0].verify(), Kind.EXPIRED, "idle-timeout")


@pytest.mark.parametrize("max_queue", [0, 10])
async def test_a_queued_episode_whose_caller_has_gone_is_never_deployed(stack, session, max_queue):
    broker = await stack.broker("--capacity=1", f"--max-queue={max_queue}")
    facade = await stack.facade(broker)
    playing = await Rollout(session, facade, row(1)).seed()
    async with Proxy(facade) as proxy:
        gone = Rollout(session, proxy, row(2))
        waiting = asyncio.create_task(gone.count_to(1))
        await until_usage(broker, queued=1)
        await until(lambda: proxy.requests == (2 if max_queue else 1))
        await playing.call("read")  # so the facade has passed that request on
        waiting.cancel()
        await until(lambda: not proxy.open)
    await playing.call("read")
    await playing.verify()
    await Rollout(session, facade, row(3)).count_to(1)
    assert [words[2] for words in stack.events("start")] == ["1", "3"]


async def test_a_deploy_that_is_cancelled_or_times_out_is_torn_down(stack, session):
    broker = await stack.tunable_broker("--outage-timeout=0")
    facade = await stack.facade(broker)
    stack.switch("hold-deploy")
    closed, late = [await Rollout(session, facade).seed() for _ in range(2)]
    await until(lambda: len(stack.events("start")) == 2)
    await closed.post("close_session")
    await until(lambda: stack.events("close"))
    await tune(broker, "deploy-timeout = 0.1")
    assert_masked(await late.verify(), Kind.DEPLOY_FAILED, "deploy-timeout")
    await until_usage(broker, held_slots=0)
    assert len(stack.events("close")) == 2


async def test_the_cap_on_deploys_and_the_total_hold(stack):
    broker = await stack.broker("--max-deploys=2", "--total-capacity=5", f"a={SOURCE}", f"b={SOURCE}", source=None)
    stack.switch("hold-deploy")
    async with Client(broker.address) as client, contextlib.AsyncExitStack() as episodes:
        for bundle in "ab" * 4:
            await episodes.enter_async_context(client.play(bundle, "all", 0))
        assert [(await usage(broker, bundle))["starting"] for bundle in (0, 1)] == [2, 2]
        stack.switch("hold-deploy", on=False)
        await until(lambda: len(stack.events("start")) == 5)
        assert sum([(await usage(broker, bundle))["queued"] for bundle in (0, 1)]) == 3


async def test_a_full_source_makes_the_episode_wait_its_turn(stack, session):
    broker = await stack.broker()
    stack.switch("full")
    played = asyncio.create_task(play_all(session, [await stack.facade(broker)], 8))

    async def is_full():
        return (await status(broker))["bundles"][0]["source_full"]

    await until(is_full)
    stack.switch("full", on=False)
    await played


async def test_the_queue_waits_out_a_short_outage_and_nothing_is_masked(stack, session):
    broker = await stack.broker("--capacity=8", "--outage-timeout=120")
    stack.switch("fail-deploy", text="no such image")
    played = asyncio.create_task(play_all(session, [await stack.facade(broker)], 256))

    def a_task_has_been_tried_again():
        tasks = [words[2] for words in stack.events("start")]
        return len(set(tasks)) >= 5 and len(set(tasks)) < len(tasks)

    await until(a_task_has_been_tried_again)
    stack.switch("fail-deploy", on=False)
    await played
    await until_usage(broker, scored=256, masked=[], held_slots=0)


async def test_a_failing_bundle_fails_fast_with_the_last_cause_and_recovers_by_itself(stack, session):
    broker = await stack.broker("--capacity=2", "--outage-timeout=1")
    facade = await stack.facade(broker)
    stack.switch("fail-deploy", text="no such image")
    for verdict in await asyncio.gather(*(Rollout(session, facade, row(n % 32)).count_to(1) for n in range(200))):
        assert_masked(verdict, Kind.DEPLOY_FAILED, "no such image")
    assert len(stack.events("start")) < 200
    stack.switch("fail-deploy", on=False)

    async def scores():
        return not (await Rollout(session, facade).count_to(1))["mask_sample"]

    await until(scores)
    await play_all(session, [facade], 20)


async def test_warm_episodes_are_claimed_once_and_give_way(stack, session):
    broker = await stack.broker("--capacity=8")
    facade = await stack.facade(broker)
    warm = ("episode-broker", "warm", "Counting", f"--broker={broker.address}")
    assert await stack.run(*warm, "--split=eval", "--copies=2") == (0, "warming 8 episodes, as slots allow\n")
    await until_usage(broker, warm=8)
    for _ in range(2):
        assert (await Rollout(session, facade, row(1, split="eval")).count_to(1))["reward"] == 1.01
    assert len(stack.events("start")) == 8
    await Rollout(session, facade, row(1, split="eval")).count_to(1)
    assert len(stack.events("start")) == 9
    await asyncio.gather(*(Rollout(session, facade).seed() for _ in range(8)))
    await until_usage(broker, warm=0, active=8)
    assert stack.most_at_once() == 8


async def test_warm_reads_a_rows_file_as_people_save_it_and_names_a_bad_line(stack):
    broker = await stack.broker("--warm-timeout=1")
    rows = stack.folder / "rows.jsonl"
    warm = ("episode-broker", "warm", "Counting", f"--broker={broker.address}", f"--rows={rows}")
    typed = {"task_id": {"taskset": "t", "task_id": "count-2"}, "task_input": {"task_data": row(2)}}
    rows.write_bytes(f"\ufeff{json.dumps(row(1))}\r\n\r\n{json.dumps(typed)}\r\n".encode())
    assert (await stack.run(*warm))[0] == 0
    await until(lambda: len(stack.events("close")) == 2, "the warm episodes to expire")
    assert [words[2] for words in stack.events("start")] == ["1", "2"]
    rows.write_text(json.dumps(row(1)) + '\n{"split": "all"}\n')
    code, output = await stack.run(*warm)
    assert (code, f"{rows}:2 needs" in output, len(stack.events("start"))) == (1, True, 2)
