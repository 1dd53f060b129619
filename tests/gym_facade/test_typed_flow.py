"""Gym's typed flow, in which the caller names each episode and closes it."""

import asyncio

import fastapi
import httpx
import pytest
from nemo_gym.base_resources_server import (
    ResourcesCloseSessionResponse,
    ResourcesSeedSessionRequest,
    ResourcesSeedSessionResponse,
)
from nemo_gym.testing.session_conformance import check_resources_session_contract

from broker.episodes import Kind
from tests import counting
from tests.sources.rollouts import TypedRollout, without_tool
from tests.stack import until, until_usage, usage


@pytest.fixture
async def broker(stack):
    return await stack.broker()


@pytest.fixture
async def facade(stack, broker):
    return await stack.facade(broker)


def forwarding_to(url):
    app = fastapi.FastAPI()

    @app.post("/{route}")
    async def forward(route: str, request: fastapi.Request):
        async with httpx.AsyncClient(timeout=None, trust_env=False) as client:
            reply = await client.post(f"{url}/{route}", content=await request.body(), headers=request.headers.raw)
        return fastapi.Response(reply.content, reply.status_code, reply.headers)

    return app


@pytest.mark.parametrize("mcp", [False, True])
async def test_gyms_own_contract_and_models_accept_the_facade(stack, session, broker, mcp):
    facade = await stack.facade(broker, *["--mcp"] * mcp)
    seed = ResourcesSeedSessionRequest.model_validate(TypedRollout(session, facade).seed_request)
    await asyncio.to_thread(check_resources_session_contract, forwarding_to(facade.url), seed, keeps_state=True)

    rollout = TypedRollout(session, facade, name="named")
    seeded = ResourcesSeedSessionResponse.model_validate((await rollout.try_seed()).json)
    assert (seeded.resources_session_id, seeded.resources_tools is not None) == ("named", mcp)
    assert ResourcesCloseSessionResponse.model_validate(await rollout.close()).resources_session_id == "named"
    await until_usage(broker, held_slots=0)


async def test_fifty_identical_seeds_at_once_over_two_facades_take_one_episode(stack, session, broker):
    facades = await asyncio.gather(stack.facade(broker), stack.facade(broker))
    twins = [TypedRollout(session, facades[number % 2], name="one") for number in range(50)]
    await asyncio.gather(*(twin.seed() for twin in twins))

    assert [await twin.call("increment", {"tag": n}) for n, twin in enumerate(twins[:2])] == ["1", "2"]
    assert (await usage(broker))["held_slots"] == 1
    assert (await twins[1].verify())["reward"] == counting.reward_for(0, 2)
    assert len(stack.events("start")) == 1


async def test_a_new_attempt_is_a_new_episode_which_the_old_ones_close_leaves_alone(stack, session, facade):
    first, second = (TypedRollout(session, facade, counting.row(3), name="one", attempt=n) for n in range(2))
    for attempt in (first, second):
        await attempt.seed()
        assert await attempt.call("increment") == "1"
    await first.close()

    assert (await second.verify())["reward"] == counting.reward_for(3, 1)
    assert len(stack.events("start")) == 2


async def test_a_close_without_a_cookie_ends_the_episode_unscored(stack, session, facade):
    rollout = await TypedRollout(session, facade, name="one").seed()
    await rollout.call("increment")
    assert await TypedRollout(session, facade, name="one").close() == {"resources_session_id": "one"}

    await until(lambda: stack.events("close"))
    verdict = await rollout.verify()
    assert (verdict["mask_sample"], verdict["failure_kind"]) == (True, Kind.CLOSED)
    assert not stack.events("score")


async def test_a_close_before_its_seed_leaves_no_episode_even_after_the_broker_restarts(stack, session, broker, facade):
    for name in ("early", "late"):
        await TypedRollout(session, facade, name=name).close()
    assert (await TypedRollout(session, facade, name="early").try_seed()).status == 409
    await broker.restart()
    assert (await TypedRollout(session, facade, name="late").try_seed()).status == 409

    assert (await TypedRollout(session, facade).count_to(1))["reward"] == counting.reward_for(0, 1)
    assert len(stack.events("start")) == 1


async def test_an_episode_with_a_tool_that_the_verifys_row_does_not_show_is_masked(session, facade):
    row = without_tool(counting.row(), "act")
    for calls in (0, 1):
        verdict = await TypedRollout(session, facade, row).count_to(calls)
        assert (verdict["mask_sample"], verdict["failure_kind"], verdict["reward"]) == (True, Kind.BAD_ROW, 0)
        assert "does not show the model: act" in verdict["failure_reason"]
