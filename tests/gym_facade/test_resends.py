"""A dropped request is sent again with nothing to mark it. Its effect must happen once."""

import asyncio
import json
import signal

import httpx
import pytest

from broker.episodes import Kind
from tests.counting import row
from tests.proxy import Proxy
from tests.stack import Rollout, assert_masked, response, until


@pytest.mark.parametrize("earlier", [0, 2])
async def test_a_call_cut_while_it_runs_counts_once(served, gyms_client, earlier):
    stack = served.stack
    async with Proxy(served.facade) as proxy:
        rollout = await Rollout(gyms_client, proxy).seed()
        for _ in range(earlier):
            await rollout.call("increment")
        stack.switch("hold-call")
        waiting, connections = len(stack.events("waiting")), proxy.connections
        call = asyncio.create_task(rollout.call("increment", {"while": "hold-call"}))
        await until(lambda: len(stack.events("waiting")) > waiting)
        proxy.cut()
        await until(lambda: proxy.connections > connections)
        stack.switch("hold-call", on=False)
        assert await call == str(earlier + 1)
        assert await rollout.call("increment", {"while": "hold-call"}) == str(earlier + 2)
        assert (await rollout.verify())["reward"] == earlier + 2


@pytest.mark.parametrize("earlier", [0, 2])
async def test_a_call_whose_reply_is_lost_counts_once_and_gets_the_first_answer(served, gyms_client, earlier):
    async with Proxy(served.facade) as proxy:
        rollout = await Rollout(gyms_client, proxy).seed()
        for _ in range(earlier):
            await rollout.call("increment")
        proxy.swallow_reply = True
        assert await rollout.call("increment") == str(earlier + 1)
        assert proxy.connections == 2
        proxy.swallow_reply = True
        assert (await rollout.verify())["reward"] == earlier + 1


@pytest.mark.parametrize("adopts", [True, False])
async def test_two_deliberate_increments_count_two(served, gyms_client, adopts):
    assert (await Rollout(gyms_client, served.facade, adopts=adopts).count_to(2))["reward"] == 2


def test_a_client_with_only_the_seeds_cookie_and_a_connection_for_each_call_gets_every_call(served):
    url = served.facade.url
    headers = {"Cookie": httpx.post(f"{url}/seed_session", json=row()).headers["set-cookie"].split(";")[0]}
    assert [httpx.post(f"{url}/increment", json={}, headers=headers).text for _ in range(3)] == ["1", "2", "3"]
    request = row() | {"response": response("Done.", *["increment"] * 3)}
    assert httpx.post(f"{url}/verify", json=request, headers=headers).json()["reward"] == 3


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
async def test_a_first_call_outlives_the_facade_that_was_serving_it(served, session, ending):
    stack = served.stack
    facade = await stack.facade(served.broker)
    rollout = await Rollout(session, facade).seed()
    stack.switch("hold-call")
    waiting = len(stack.events("waiting"))
    call = asyncio.create_task(rollout.call("increment", {"while": "hold-call"}))
    await until(lambda: len(stack.events("waiting")) > waiting)
    facade.signal(ending)
    assert await facade.ended() == (0 if ending == signal.SIGTERM else -ending)
    stack.switch("hold-call", on=False)
    await facade.start().listening()
    assert await call == "1"
    assert (await rollout.verify())["reward"] == 1


async def test_a_first_call_that_ran_twice_unnoticed_is_masked(served, session):
    rollout = await Rollout(session, served.facade).seed()
    seeds = rollout.cookies
    await rollout.post("increment")
    rollout.cookies = seeds  # as if the reply had vanished while the connection stayed open
    await rollout.call("increment")
    assert_masked(await rollout.verify(), Kind.UNCERTAIN_CALL, "more often")


async def test_a_client_with_only_the_seeds_cookie_is_scored_after_a_lost_reply(served, session):
    async with Proxy(served.facade) as proxy:
        rollout = await Rollout(session, proxy, adopts=False).seed()
        proxy.swallow_reply = True
        await rollout.call("increment")
        assert (await rollout.verify())["reward"] == 1


async def test_an_idempotency_key_settles_it_either_way(served, session):
    rollout = await Rollout(session, served.facade, adopts=False).seed()
    answers = [(await rollout.post("increment", headers={"Idempotency-Key": key})).text for key in "aabca"]
    assert answers == ["1", "1", "2", "3", "1"]
    assert (await rollout.post("read", headers={"Idempotency-Key": "a"})).status == 422
    assert (await rollout.verify(response("Done.", *["increment"] * 3)))["reward"] == 3


async def test_a_resend_whose_answer_is_no_longer_kept_is_masked_and_not_run(served, session):
    rollout = await Rollout(session, served.facade).seed()
    await rollout.call("increment", headers={"Idempotency-Key": "a"})
    await rollout.call("act", json.dumps({"do": "echo", "text": "x", "times": 100_000}).encode())
    increments = served.stack.events("increment")
    await rollout.call("increment", headers={"Idempotency-Key": "a"})
    assert_masked(await rollout.verify(), Kind.UNCERTAIN_CALL, "dropped")
    assert served.stack.events("increment") == increments
