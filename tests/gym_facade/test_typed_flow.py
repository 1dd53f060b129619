"""Gym's typed flow, in which the caller names each episode and closes it."""

import asyncio

import fastapi
import pytest
from nemo_gym.base_resources_server import (
    ResourcesCloseSessionResponse,
    ResourcesSeedSessionRequest,
    ResourcesSeedSessionResponse,
)
from nemo_gym.testing.session_conformance import check_resources_session_contract
from starlette.testclient import TestClient

from broker.client import Credentials
from broker.episodes import Kind
from gym_facade.app import Facade
from gym_facade.options import FacadeOptions
from tests import counting
from tests.sources.rollouts import TypedRollout, without_tool
from tests.stack import until, until_usage


@pytest.fixture
def events(served):
    """What the environment has done since the test began."""
    earlier = len(served.stack.events())
    return lambda kind: [words for words in served.stack.events()[earlier:] if words[0] == kind]


def forwarding_to(http):
    """Gym's check runs no lifespan, and the facade needs its own."""
    app = fastapi.FastAPI()

    @app.post("/{route}")
    async def forward(route: str, request: fastapi.Request):
        http.cookies.clear()
        reply = http.post(f"/{route}", content=await request.body(), headers=request.headers.raw)
        return fastapi.Response(reply.content, reply.status_code, reply.headers)

    return app


@pytest.mark.parametrize("mcp", [False, True])
def test_gyms_own_contract_and_models_accept_the_app(served, mcp):
    app = Facade(FacadeOptions(broker=served.broker.address, job=f"contract-{mcp}", mcp=mcp), Credentials())
    named = TypedRollout(None, "", name="named")
    with TestClient(app) as http:
        seeded = ResourcesSeedSessionResponse.model_validate(http.post("/seed_session", json=named.seed_request).json())
        closed = ResourcesCloseSessionResponse.model_validate(
            http.post("/close_session", json=named.close_request).json()
        )
        seed = ResourcesSeedSessionRequest.model_validate(TypedRollout(None, "").seed_request)
        check_resources_session_contract(forwarding_to(http), seed, keeps_state=True)
    assert (seeded.resources_session_id, closed.resources_session_id) == ("named", "named")
    assert (seeded.resources_tools is not None) == mcp
    asyncio.run(until_usage(served.broker, held_slots=0))


async def test_fifty_identical_seeds_at_once_over_two_facades_take_one_episode(served, session, events):
    facades = [served.facade, await served.stack.facade(served.broker)]
    twins = [TypedRollout(session, facades[number % 2], name="twins") for number in range(50)]
    await asyncio.gather(*(twin.seed() for twin in twins))

    assert [await twin.call("increment", {"tag": n}) for n, twin in enumerate(twins[:2])] == ["1", "2"]
    transcript = {"output": twins[0].items + twins[1].items}  # they shared a cookie, as parallel calls do
    assert (await twins[1].verify(transcript))["reward"] == counting.reward_for(0, 2)
    await until_usage(served.broker, held_slots=0)
    assert len(events("start")) == 1


async def test_a_new_attempt_is_a_new_episode_which_the_old_ones_close_leaves_alone(served, session, events):
    first, second = (TypedRollout(session, served.facade, counting.row(3), name="retried", attempt=n) for n in range(2))
    for attempt in (first, second):
        await attempt.seed()
        assert await attempt.call("increment") == "1"
    await first.close()

    assert (await second.verify())["reward"] == counting.reward_for(3, 1)
    assert len(events("start")) == 2


async def test_a_close_without_a_cookie_ends_the_episode_unscored(served, session, events):
    rollout = await TypedRollout(session, served.facade, name="closed").seed()
    await rollout.call("increment")
    assert await TypedRollout(session, served.facade, name="closed").close() == {"resources_session_id": "closed"}

    [(_, name, _)] = events("increment")
    await until(lambda: ["close", name] in events("close"))
    verdict = await rollout.verify()
    assert (verdict["mask_sample"], verdict["failure_kind"]) == (True, Kind.CLOSED)
    assert not events("score")


async def test_a_close_before_its_seed_leaves_no_episode_even_after_the_broker_restarts(served, session, events):
    for name in ("early", "late"):
        await TypedRollout(session, served.facade, name=name).close()
    assert (await TypedRollout(session, served.facade, name="early").try_seed()).status == 409
    await served.broker.restart()
    assert (await TypedRollout(session, served.facade, name="late").try_seed()).status == 409

    assert (await TypedRollout(session, served.facade).count_to(1))["reward"] == counting.reward_for(0, 1)
    assert len(events("start")) == 1


async def test_an_episode_with_a_tool_that_the_verifys_row_does_not_show_is_masked(served, session):
    row = without_tool(counting.row(), "act")
    for calls in (0, 1):
        verdict = await TypedRollout(session, served.facade, row).count_to(calls)
        assert (verdict["mask_sample"], verdict["failure_kind"], verdict["reward"]) == (True, Kind.BAD_ROW, 0)
        assert "does not show the model: act" in verdict["failure_reason"]
