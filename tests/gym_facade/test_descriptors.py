"""A facade with fewer file descriptors than rollouts."""

import asyncio
import contextlib
import time
from collections import Counter

import aiohttp
import pytest

from broker.episodes import Kind
from gym_facade.server.connection import _REPLY_GRACE
from tests.counting import reward_for, row
from tests.gym_facade.test_export_launched import launch
from tests.proxy import Proxy
from tests.stack import BIN, PATIENCE, Rollout, assert_masked, gym_session, until, until_usage

WARNING = "Raise the hard limit"
NOT_GYM = {"User-Agent": "another client"}


async def facade_under(stack, limit, broker, *flags):
    """`limit` is the arguments of `ulimit`."""
    serve = [BIN / "gym-facade", "serve", f"--broker={broker.address}", "--port=0", *flags]
    return await stack.start("/bin/bash", "-c", f'ulimit {limit} && exec "$@"', "bash", *serve).listening()


async def all_of(rollouts):
    return await asyncio.wait_for(asyncio.gather(*rollouts), PATIENCE)


async def play_behind_held_deploys(stack, session, facade, broker, count):
    """No deploy ends until every rollout has been seeded, so that all want a connection at once."""
    stack.switch("hold-deploy")
    playing = asyncio.ensure_future(all_of(Rollout(session, facade, row(n % 32)).count_to(1) for n in range(count)))
    await until_usage(broker, queued=count - 64)
    stack.switch("hold-deploy", on=False)
    assert [verdict["reward"] for verdict in await playing] == [reward_for(n % 32, 1) for n in range(count)]


async def test_1536_rollouts_finish_on_1024_descriptors_and_the_log_says_so_once(stack, session):
    broker = await stack.broker("--capacity=64")
    facade = await facade_under(stack, "-n 1024", broker, "--max-held=0")
    await play_behind_held_deploys(stack, session, facade, broker, 1536)
    [line] = [line for line in facade.output.splitlines() if " warning " in line]
    assert "only 1024 file descriptors" in line and WARNING in line


async def test_the_server_that_gym_launches_keeps_descriptors_too(stack, session):
    broker = await stack.broker("--capacity=64")
    server = await launch(stack, "shared", shell="ulimit -n 200 && exec {} app.py", broker=broker.address).listening()
    await play_behind_held_deploys(stack, session, server, broker, 400)
    assert server.output.count(WARNING) == 1


async def test_a_soft_limit_is_raised_and_nothing_is_said(stack, session):
    broker = await stack.broker("--capacity=64")
    facade = await facade_under(stack, "-S -n 128", broker)
    await play_behind_held_deploys(stack, session, facade, broker, 256)
    assert " warning " not in facade.output


async def test_no_request_is_dropped_when_more_are_in_play_than_there_are_descriptors(stack, pauses):
    """Each rollout has a connection of its own, which it keeps open and does not resend on."""
    facade = await facade_under(stack, "-n 128", await stack.broker("--capacity=256"))
    async with contextlib.AsyncExitStack() as sessions:

        async def play(number):
            session = Unforgiving(await sessions.enter_async_context(gym_session()), pauses)
            return await Rollout(session, facade, row(number % 32), headers=NOT_GYM).count_to(2, sleep=0.05)

        verdicts = await all_of(map(play, range(256)))
    assert [verdict["reward"] for verdict in verdicts] == [reward_for(n % 32, 2) for n in range(256)]


class Pauses:
    """Whether this process has stood still for so long that a full facade may rightly take its callers for idle."""

    def __init__(self):
        self._ran_at = time.monotonic()
        self._longest = 0

    def was_long(self):
        now = time.monotonic()
        self._longest = max(self._longest, now - self._ran_at)
        self._ran_at = now
        return self._longest > _REPLY_GRACE / 2

    async def watch(self):
        while not self.was_long():
            await asyncio.sleep(0.01)


@pytest.fixture
async def pauses():
    watched = Pauses()
    watching = asyncio.create_task(watched.watch())
    yield watched
    watching.cancel()


class Unforgiving:
    """A session on which a dropped request fails the test, unless the caller has paused."""

    def __init__(self, session, pauses):
        self._session = session
        self._pauses = pauses

    async def post(self, *arguments, **options):
        try:
            return await self._session.post(*arguments, **options)
        except aiohttp.ClientError as error:
            if self._pauses.was_long():
                raise
            raise AssertionError("a request was dropped") from error


async def test_idle_connections_make_way(stack, session):
    facade = await facade_under(stack, "-n 128", await stack.broker())
    host, port = facade.url.removeprefix("http://").split(":")
    idle = []
    for _ in range(128):
        reader, writer = await asyncio.open_connection(host, port)
        writer.write(b"GET / HTTP/1.1\r\nHost: facade\r\n\r\n")
        idle.append((reader, writer))
    heads = await all_of(reader.readuntil(b"\r\n\r\n") for reader, _ in idle)
    assert all(head.startswith(b"HTTP/1.1 200") for head in heads)
    for _, writer in idle:
        writer.close()


async def test_callers_that_do_not_resend_are_masked_past_the_room_to_wait_and_the_rest_play(stack, session, pauses):
    broker = await stack.broker("--capacity=4")
    facade = await facade_under(stack, "-n 128", broker)
    stack.switch("hold-deploy")
    rollouts = [
        asyncio.create_task(Rollout(Unforgiving(session, pauses), facade, headers=NOT_GYM).count_to(1))
        for _ in range(128)
    ]
    done, _ = await asyncio.wait(rollouts, timeout=PATIENCE, return_when=asyncio.FIRST_COMPLETED)
    assert_masked(done.pop().result(), Kind.QUEUE_TIMEOUT, "no file descriptor left")
    stack.switch("hold-deploy", on=False)
    outcomes = Counter((verdict["mask_sample"], verdict["reward"]) for verdict in await all_of(rollouts))
    assert outcomes.keys() == {(True, 0), (False, 1)}
    assert outcomes[False, 1] > 32
    await until_usage(broker, held_slots=0, queued=0)


async def test_a_full_facade_can_still_dial_its_broker(stack, session):
    async with Proxy(await stack.broker("--capacity=256")) as proxy:
        facade = await facade_under(stack, "-n 128", proxy)
        rollouts = [await Rollout(session, facade).seed() for _ in range(160)]
        stack.switch("hold-call")
        calls = asyncio.ensure_future(all_of(each.call("increment", {"while": "hold-call"}) for each in rollouts))
        await until(lambda: len(stack.events("waiting")) > 40)
        proxy.cut()
        await until(lambda: "connected to the broker" in facade.output)
        stack.switch("hold-call", on=False)
        assert await calls == ["1"] * 160
