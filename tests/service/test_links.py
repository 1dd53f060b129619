import asyncio
import random
import signal

import psutil
import pytest

from broker.client import Client
from broker.episodes import Kind
from examples.ports import free_port
from tests.counting import SOURCE, reward_for, row
from tests.proxy import Proxy
from tests.stack import Rollout, assert_masked, gym_session, response, status, until, until_usage


@pytest.mark.parametrize("link", ["facade", "worker"])
async def test_cutting_a_stream_a_hundred_times_under_load_masks_nothing(stack, session, link):
    broker = await stack.broker("--capacity=32", f"--workers={int(link == 'facade')}")
    async with Proxy(broker) as proxy:
        facade = await stack.facade(proxy if link == "facade" else broker)
        if link == "worker":
            stack.worker(proxy)
        played, cutting, chance = [], True, random.Random(0)

        async def play(index):
            while cutting:
                verdict = await Rollout(session, facade, row(index), adopts=index % 2 == 0).count_to(4)
                assert verdict["reward"] == reward_for(index, 4), verdict["failure_reason"]
                played.append(index)

        load = asyncio.gather(*(play(number % 32) for number in range(48)))
        for cuts in range(100):
            done = len(stack.events("increment")) + chance.randrange(1, 40)
            await until(lambda done=done: len(stack.events("increment")) >= done or load.done())
            await until(lambda cuts=cuts: proxy.connections > cuts + (link == "facade"))
            proxy.cut()
        cutting = False
        await load
        assert proxy.connections >= 100
        assert (len(stack.events("start")), len(stack.events("increment"))) == (len(played), 4 * len(played))


async def test_a_facade_may_start_before_its_broker(stack, session):
    address = f"127.0.0.1:{free_port()}"
    facade = await stack.facade(address)
    rollout = asyncio.create_task(Rollout(session, facade).count_to(2))
    stack.start("episode-broker", "serve", SOURCE, f"--listen={address}")
    assert (await rollout)["reward"] == 2


async def test_keepalives_find_a_silent_link_and_the_call_resumes_on_a_new_one(stack, session):
    async with Proxy(await stack.broker()) as proxy:
        facade = await stack.facade(proxy, "--broker-timeout=16")
        rollout = await Rollout(session, facade).seed()
        proxy.blackhole()
        call = asyncio.create_task(rollout.call("increment"))
        await until(lambda: "did not respond" in facade.output)
        proxy.blackhole(False)
        assert await call == "1"
        assert (await rollout.verify())["reward"] == 1


@pytest.mark.parametrize("fault", ["killed", "frozen", "blackholed"])
async def test_a_broker_that_stays_away_masks_rollouts_with_that_cause(stack, session, fault):
    broker = await stack.broker()
    async with Proxy(broker) as proxy:
        facade = await stack.facade(proxy, "--broker-timeout=3")
        calling, verifying = [await Rollout(session, facade).seed() for _ in range(2)]
        proxy.blackhole() if fault == "blackholed" else broker.signal(
            signal.SIGKILL if fault == "killed" else signal.SIGSTOP
        )

        async def call_then_verify():
            await calling.call("increment")
            return await calling.verify()

        for verdict in await asyncio.gather(
            call_then_verify(), verifying.verify(), Rollout(session, facade).count_to(3)
        ):
            assert_masked(verdict, Kind.BROKER_UNREACHABLE, proxy.address)


async def test_a_rollout_that_missed_a_call_is_masked_even_when_the_broker_comes_back(stack, session):
    broker = await stack.broker()
    direct = await stack.facade(broker)
    async with Proxy(broker) as proxy:
        facade = await stack.facade(proxy, "--broker-timeout=3")
        adopting, forgetful = [await Rollout(session, facade, adopts=adopts).seed() for adopts in (True, False)]
        untouched = await Rollout(session, facade, adopts=False).seed()
        proxy.blackhole()
        _, output, _ = await asyncio.gather(*(each.call("increment") for each in (adopting, forgetful, untouched)))
        assert_masked(await adopting.verify(url=direct), Kind.BROKER_UNREACHABLE, "")
        transcript = {"output": [{"type": "function_call_output", "output": output}]}
        assert_masked(await forgetful.verify(transcript, url=direct), Kind.BROKER_UNREACHABLE, "")
        proxy.blackhole(False)
        await until_usage(broker, held_slots=0)
        assert_masked(await untouched.verify(response(), url=direct), Kind.BROKER_UNREACHABLE, "broker-timeout")


async def test_descriptors_and_memory_are_flat_after_a_thousand_reconnects(stack):
    broker = await stack.broker()
    async with Proxy(broker) as proxy:
        facade = await stack.facade(proxy, "--log-level=error")
        async with gym_session() as session:
            rollout = await Rollout(session, facade).seed()

            async def reconnect(times):
                for _ in range(times):
                    proxy.cut()
                    assert await rollout.call("read", headers={"Idempotency-Key": "same"}) == "0"
                return [footprint(process.pid) for process in (broker, facade)]

            assert_flat(await reconnect(200), await reconnect(1000))
        assert proxy.connections >= 1200


async def test_descriptors_and_memory_are_flat_after_a_hundred_thousand_episodes(stack):
    broker = await stack.broker("--capacity=256", "--journal-size=8")
    [worker] = (await status(broker))["workers"]
    async with Client(broker.address) as client:

        async def play(count):
            for _ in range(count):
                async with client.play("", "all", 1) as episode:
                    assert (await episode.verify()).reward == 0.01

        async def play_thousands(thousands):
            await asyncio.gather(*(play(thousands * 4) for _ in range(250)))
            await until_usage(broker, held_slots=0)
            return [footprint(pid) for pid in (broker.pid, worker["pid"])]

        assert_flat(await play_thousands(25), await play_thousands(100))
    assert next(stack.folder.rglob("journal.sqlite")).stat().st_size < 16 << 20


def footprint(pid):
    process = psutil.Process(pid)
    return process.num_fds(), process.memory_info().rss >> 20


def assert_flat(before, after):
    for (descriptors, memory), (later_descriptors, later_memory) in zip(before, after, strict=True):
        assert later_descriptors <= descriptors + 3 and later_memory <= memory + 8, (before, after)
    print(before, after)
