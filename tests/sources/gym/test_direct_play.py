"""The Gym source beside Gym's own client, on a resources server in this process."""

import asyncio
import contextlib
import io
import socket
from unittest import mock

import orjson
import pytest
import uvicorn
from fastapi import Request
from fastapi.responses import RedirectResponse

from broker.episodes import Answer, BrokerError, Kind, Task
from broker.sources.gym.source import GymSource

ROW = {"responses_create_params": {"input": []}}
RESPONSE = {"id": "r", "created_at": 0, "model": "m", "object": "response", "output": [], "tools": []}
VERIFY = orjson.dumps(ROW | {"response": RESPONSE | {"parallel_tool_calls": False, "tool_choice": "auto"}})


def app_of(name="Shop"):
    """Its reward is the sum of the session's orders, and each order is a component."""
    from nemo_gym import base_resources_server as gym
    from nemo_gym.server_utils import SESSION_ID_KEY, ServerClient

    orders = {}

    class Verified(gym.BaseVerifyResponse):
        reward_components: dict[str, float]

    async def verify(self, request: Request, body: gym.BaseVerifyRequest) -> Verified:
        amounts = orders.get(request.session[SESSION_ID_KEY], [])
        components = {str(number): amount for number, amount in enumerate(amounts)}
        return Verified(**body.model_dump(), reward=min(100, sum(amounts)), reward_components=components)

    config = gym.BaseResourcesServerConfig(host="127.0.0.1", port=1, entrypoint="app.py", name="shop")
    server = type(name, (gym.SimpleResourcesServer,), {"verify": verify, "__module__": __name__})
    app = server(config=config, server_client=mock.Mock(spec=ServerClient)).setup_webserver()

    @app.post("/order/")
    async def order(request: Request, body: dict):
        orders.setdefault(request.session[SESSION_ID_KEY], []).append(float(body["amount"]))
        return body

    @app.get("/orders")
    async def listed(request: Request):
        return orders.get(request.session[SESSION_ID_KEY])

    @app.post("/moved")
    async def moved(body: dict):
        return RedirectResponse(body["to"], body["status"])

    return app


@contextlib.asynccontextmanager
async def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        source = GymSource(f"gym+{url}")
        try:
            yield url, source
        finally:
            await source.close()
            server.should_exit = True
            await running


async def brokered(source, calls):
    episode = await source.start(Task("", 0, row=orjson.dumps(ROW)))
    outputs = [await episode.call(tool, orjson.dumps(arguments)) for tool, arguments in calls]
    return [(output.status, output.text) for output in outputs], await episode.score(Answer(request=VERIFY))


async def test_redirects_are_followed_as_gyms_client_follows_them(gyms_client):
    calls = [("order", {"amount": 2})]
    calls += [("moved", {"to": "/orders", "status": status}) for status in (301, 302, 303, 307)]
    calls += [("moved", {"to": "order", "status": status, "amount": 3}) for status in (307, 308)]
    cookies = {}

    async def post(url, body):
        headers = {"Content-Type": "application/json"}
        reply = await gyms_client.post(url, io.BytesIO(body), cookies=cookies, headers=headers)
        cookies.update({name: cookie.value for name, cookie in reply.cookies.items()})
        return reply.status, await reply.text()

    async with serving(app_of()) as (url, source):
        await post(f"{url}/seed_session", orjson.dumps(ROW))
        direct = [await post(f"{url}/{tool}", orjson.dumps(arguments)) for tool, arguments in calls]
        _, verified = await post(f"{url}/verify", VERIFY)
        await source.open()
        outputs, verdict = await brokered(source, calls)
    assert outputs == direct
    assert verdict.reward == orjson.loads(verified)["reward"] == 8


@pytest.mark.parametrize("amount", ["nan", "inf"])
async def test_a_component_that_is_not_finite_masks_though_the_server_clamped_its_reward(amount):
    async with serving(app_of()) as (_, source):
        await source.open()
        _, verdict = await brokered(source, [("order", {"amount": amount})])
    assert (verdict.failure.kind, "component" in verdict.failure.reason) == (Kind.SCORING_FAILED, True)


async def test_a_server_whose_verify_is_a_stub_for_its_own_agent_is_refused():
    from resources_servers.legal_agent_bench.app import LegalAgentBenchResourcesServer

    async with serving(app_of(LegalAgentBenchResourcesServer.__name__)) as (_, source):
        with pytest.raises(BrokerError, match="always gives 0"):
            await source.open()
