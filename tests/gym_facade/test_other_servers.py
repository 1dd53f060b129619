"""The app as a user may run it: under TestClient or a plain uvicorn, and with middleware of theirs."""

import asyncio
import contextlib
import socket

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from broker.client import Credentials
from broker.episodes import Kind
from gym_facade.app import Facade
from gym_facade.options import FacadeOptions
from gym_facade.replies import TOKEN_HEADER
from gym_facade.server.processes import server_config
from tests.counting import reward_for, row
from tests.gym_facade.scripted import NEVER, ScriptedBroker, app_over, with_middleware
from tests.stack import Rollout, response, until

SERVERS = {
    "ours": lambda app: server_config(lambda: app, workers=1),
    "httptools": lambda app: uvicorn.Config(app, log_config=None),
    "h11": lambda app: uvicorn.Config(app, log_config=None, http="h11"),
}
MCP_CALL = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "read"}}
MCP_HEADERS = {TOKEN_HEADER: "0" * 32, "accept": "application/json, text/event-stream"}

with_and_without_middleware = pytest.mark.parametrize(
    "dress", [lambda app: app, with_middleware], ids=["bare", "dressed"]
)


@contextlib.asynccontextmanager
async def serving(config):
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await running


def facade_of(broker):
    return Facade(FacadeOptions(broker=broker.address), Credentials())


@with_and_without_middleware
def test_a_rollout_plays_under_test_client(served, dress):
    with TestClient(dress(facade_of(served.broker))) as http:
        http.post("/seed_session", json=row(3))
        assert [http.post("/increment").text for _ in range(2)] == ["1", "2"]
        assert http.post("/verify", json=row(3) | {"response": response()}).json()["reward"] == reward_for(3, 2)


@with_and_without_middleware
def test_an_app_that_is_mounted_in_another_has_its_routes_below_that_path(dress):
    broker = ScriptedBroker()
    app = dress(app_over(broker))
    outer = Starlette(routes=[Mount("/facade", app)], lifespan=app.router.lifespan_context)
    with TestClient(outer) as http:
        http.post("/facade/ng-rollout/r/seed_session", json=row(3))
        assert http.post("/facade/ready").text == "ran ready"
        assert (http.get("/facade/").status_code, http.get("/facade/verify").status_code) == (200, 404)
    assert broker.operations == ["seed", "step"]


@pytest.mark.parametrize("server", SERVERS)
async def test_rollouts_play_through_middleware_which_sees_the_routed_path(served, session, server):
    async with serving(SERVERS[server](with_middleware(facade_of(served.broker)))) as url:
        verdicts = await asyncio.gather(*(Rollout(session, url, row(index)).count_to(2) for index in range(32)))
        assert [verdict["reward"] for verdict in verdicts] == [reward_for(index, 2) for index in range(32)]
        async with session.post(f"{url}/ng-rollout/r/close_session") as reply:
            assert (reply.headers["x-seen"], reply.headers["content-encoding"]) == ("/close_session", "gzip")


@with_and_without_middleware
@pytest.mark.parametrize("route", ["read", "mcp"])
async def test_a_plain_uvicorn_withdraws_a_call_whose_caller_has_gone(session, caplog, dress, route):
    broker = ScriptedBroker()
    broker.answers["step"].append(NEVER)
    async with serving(SERVERS["httptools"](dress(app_over(broker, mcp=True)))) as url:
        rollout = await Rollout(session, url).seed()
        call = session.post(f"{url}/{route}", json=MCP_CALL, headers=MCP_HEADERS, cookies=rollout.cookies)
        calling = asyncio.create_task(call)
        await broker.waiting.wait()
        calling.cancel()
        await broker.withdrawn.wait()
        assert await rollout.call("read") == "ran read"
    assert "give_up" not in broker.operations
    assert "ERROR" not in caplog.text


async def test_a_call_that_a_stopping_plain_uvicorn_answers_with_its_own_500_masks_the_episode(session):
    broker = ScriptedBroker()
    broker.answers["step"].append(NEVER)
    async with serving(uvicorn.Config(app_over(broker), log_config=None, timeout_graceful_shutdown=0)) as url:
        rollout = await Rollout(session, url).seed()
        calling = asyncio.create_task(rollout.post("read"))
        await broker.waiting.wait()
    assert (await calling).status == 500
    assert broker.last("give_up").failure.kind == Kind.SHUTDOWN
