import asyncio

from broker.episodes import MIB
from tests.counting import reward_for, row
from tests.proxy import Proxy
from tests.stack import Rollout, until, workers

LARGE = 15 * MIB


def echo(size):
    return {"do": "echo", "text": "0123456789abcdef", "times": size // 16}


async def test_large_frames_cross_slow_links_both_ways_and_the_small_calls_behind_them_are_not_masked(stack, session):
    async def cross(link):
        broker = await stack.broker("--capacity=16", f"--workers={int(link == 'facade')}", "--worker-timeout=14")
        async with Proxy(broker) as proxy:
            facade = await stack.facade(proxy if link == "facade" else broker)
            if link == "worker":
                stack.worker(proxy)
            await until(lambda: workers(broker, "ready"))
            sending, receiving = [await Rollout(session, facade, row(n)).seed() for n in range(2)]
            connections = proxy.connections
            proxy.rate = 1_000_000

            sent = asyncio.create_task(sending.call("increment", {"padding": "x" * LARGE}))
            received = asyncio.create_task(receiving.call("act", echo(LARGE)))
            await until(lambda: min(proxy.passed.values()) > MIB)
            small = asyncio.gather(*(Rollout(session, facade, row(n)).count_to(2) for n in range(8)))

            await until(lambda: (sent.done() and received.done()) or proxy.connections > connections)
            assert proxy.connections == connections, link
            assert (await sent, await received == "0123456789abcdef" * (LARGE // 16)) == ("1", True)
            assert [(await each.verify())["reward"] for each in (sending, receiving)] == [1, 0.01]
            assert [verdict["reward"] for verdict in await small] == [reward_for(n, 2) for n in range(8)]

    async with asyncio.TaskGroup() as group:
        group.create_task(cross("facade"))
        group.create_task(cross("worker"))


async def test_a_frame_that_is_cut_halfway_arrives_whole_on_the_next_stream_and_runs_once(stack, session):
    async with Proxy(await stack.broker()) as proxy:
        rollout = await Rollout(session, await stack.facade(proxy)).seed()
        proxy.rate = 1_000_000
        call = asyncio.create_task(rollout.call("increment", {"padding": "x" * LARGE}))
        await until(lambda: proxy.passed["up"] > MIB // 4)
        proxy.cut()
        proxy.rate = None
        assert await call == "1"
        assert (await rollout.verify())["reward"] == 1
