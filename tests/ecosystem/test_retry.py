"""The exported agent and environment server, served from this process around Gym's own code."""

import asyncio
import contextlib
import itertools
import socket
from types import SimpleNamespace

import pytest
import uvicorn
from aiohttp import web
from nemo_gym.server_utils import ServerClient
from omegaconf import OmegaConf
from yarl import URL

from broker.client import Client
from broker.episodes import MAX_OUTPUT_BYTES, Kind
from examples import scripted_model
from examples.policy import Call
from gym_facade.retry.agent import RetryAgent
from gym_facade.retry.environment_server import RetryEnvironmentServer
from gym_facade.retry.rule import DEFAULT_MAX_TRIES
from tests import counting
from tests.stack import until_usage

PARAMS = "responses_create_params"
FLOWS = ["legacy", "typed"]
COUNT = Call("increment", {})
LOSE = Call("act", {"do": "lose"})
FAIL = object()
"""In a script, where the model's server fails."""


class Model:
    """Plays one script for each try, and the last one again after that. Its tokens are the try's number."""

    def __init__(self):
        self.scripts = []
        self.tries = 0

    async def respond(self, request):
        asked = await request.json() | {"model": "scripted"}
        step = sum(item.get("type") == "function_call" for item in asked["input"])
        self.tries += step == 0
        action = [*self.scripts[min(self.tries, len(self.scripts)) - 1], "Done."][step]
        if callable(action):
            action = await action()
        if action is FAIL:
            raise web.HTTPInternalServerError
        response = scripted_model.respond(asked, lambda *_: action)
        tokens = {"prompt_token_ids": [0], "generation_token_ids": [self.tries], "generation_log_probs": [-self.tries]}
        response["output"][0] |= tokens
        return web.json_response(response)


class Relay:
    """Stands before the facade, notes each call's key, and can lose replies."""

    def __init__(self, session, facade):
        self.session = session
        self.facade = URL(facade.url)
        self.keys = []
        self.loses = itertools.repeat(False)

    async def relay(self, request):
        url = self.facade.with_path(request.raw_path, encoded=True)
        reply = await self.session.request(request.method, url, data=await request.read(), headers=request.headers)
        body = await reply.read()
        if request.path.endswith("/increment"):
            self.keys.append(request.headers.get("idempotency-key"))
            if next(self.loses, False):
                request.transport.abort()
        return web.Response(status=reply.status, body=body, headers=reply.headers)


@contextlib.asynccontextmanager
async def handling(listener, handler):
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True))
    await runner.setup()
    await web.SockSite(runner, listener).start()
    yield
    await runner.cleanup()


@contextlib.asynccontextmanager
async def serving(listener, server):
    app = server.setup_webserver()
    server.setup_exception_middleware(app)
    server.setup_cancellation_middleware(app)
    running = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    task = asyncio.create_task(running.serve([listener]))
    yield
    running.should_exit = True
    await task


@pytest.fixture
async def gym(served, gyms_client, session):
    listeners = {name: socket.create_server(("127.0.0.1", 0)) for name in ("model", "facade", *FLOWS)}
    places = {name: {"host": "127.0.0.1", "port": each.getsockname()[1]} for name, each in listeners.items()}
    config = OmegaConf.create({name: {"servers": {name: place}} for name, place in places.items()})
    client = ServerClient(head_server_config=places["model"], global_config_dict=config)

    def server(kind, name, **block):
        block |= places[name] | {"name": name, "entrypoint": "app.py"}
        block["resources_server"] = {"type": "resources_servers", "name": "facade"}
        return kind(config=block, server_client=client)

    agent = server(RetryAgent, "legacy", model_server={"type": "responses_api_models", "name": "model"})
    environment = server(
        RetryEnvironmentServer,
        "typed",
        agent_server={"type": "responses_api_agents", "name": "legacy"},
        resources_tool_transports=["direct_http"],
        default_episode_timeout_seconds=600,
        cleanup_timeout_seconds=60,
    )
    model = Model()
    relay = Relay(session, served.facade)

    async def post(flow, *scripts, **changes):
        model.scripts = scripts
        row = counting.row(**changes)
        if flow == "typed":
            task = {"task_id": {"taskset": "s", "task_id": row["task_id"]}}
            task["task_input"] = {PARAMS: row.pop(PARAMS), "task_data": row}
            row = {"episode_id": {"rollout_id": "r"}, "task": task}
        return await session.post(f"http://127.0.0.1:{places[flow]['port']}/run", json=row)

    async def run(flow, *scripts, **changes):
        reply = await post(flow, *scripts, **changes)
        assert reply.status == 200, await reply.text()
        answer = await reply.json()
        result = answer["result"] if flow == "typed" else answer
        assert result["broker_tries"] == model.tries
        return result

    async with (
        handling(listeners["model"], model.respond),
        handling(listeners["facade"], relay.relay),
        serving(listeners["legacy"], agent),
        serving(listeners["typed"], environment),
    ):
        yield SimpleNamespace(post=post, run=run, relay=relay, model=model, legacy=agent, typed=environment)
    await until_usage(served.broker, held_slots=0)


@pytest.mark.parametrize("flow", FLOWS)
async def test_a_masked_rollout_comes_back_as_its_next_try_alone(gym, flow):
    result = await gym.run(flow, [COUNT, LOSE], [COUNT, COUNT])

    assert (result["broker_tries"], result["mask_sample"], result["reward"]) == (2, False, counting.reward_for(0, 2))
    assert not result["instance_config"]["mask_sample"] and "_ng_failure_class" not in result
    generated = [item for item in result["response"]["output"] if item["type"] != "function_call_output"]
    assert [(item["generation_token_ids"], item["generation_log_probs"]) for item in generated] == [([2], [-2])] * 3


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("max_tries", [1, None])
async def test_a_rollout_that_is_masked_on_every_try_stays_masked(gym, flow, max_tries):
    if max_tries:
        getattr(gym, flow).config.max_tries = max_tries
    result = await gym.run(flow, [LOSE])
    assert (result["mask_sample"], result["failure_kind"]) == (True, Kind.LOST)
    assert result["broker_tries"] == (max_tries or DEFAULT_MAX_TRIES)


@pytest.mark.parametrize("flow", FLOWS)
async def test_a_bad_row_is_played_once(gym, flow):
    result = await gym.run(flow, [COUNT], task_id="no-such-task")
    assert (result["broker_tries"], result["failure_kind"]) == (1, Kind.BAD_ROW)


@pytest.mark.parametrize("flow", FLOWS)
async def test_a_cancelled_rollout_stays_cancelled(gym, served, flow):
    async def cancel():
        assert await Client(served.broker.address).cancel(job="default") == 1
        return COUNT

    result = await gym.run(flow, [COUNT, cancel], [COUNT])
    assert (result["broker_tries"], result["failure_kind"]) == (1, Kind.CLOSED)


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize(
    "move",
    [
        Call("close_session", {}),
        Call("seed_session", counting.row()),
        Call("verify", counting.row(response={"output": []})),
        Call("act", {"do": "echo", "text": "x", "times": MAX_OUTPUT_BYTES + 1}),
    ],
    ids=["a close", "a seed", "a verify", "an output past the limit"],
)
async def test_the_model_cannot_buy_another_try_with(gym, flow, move):
    result = await gym.run(flow, [COUNT, move], [COUNT] * 5)
    assert result["broker_tries"] == 1 and result["reward"] <= counting.reward_for(0, 1)


@pytest.mark.parametrize("flow", FLOWS)
async def test_each_call_has_a_key_of_its_own_which_its_resend_repeats(gym, flow):
    gym.relay.loses = iter([True, False, False, True])
    result = await gym.run(flow, [COUNT] * 3)

    first, second, third = dict.fromkeys(gym.relay.keys)
    assert gym.relay.keys == [first, first, second, third, third]
    assert (result["broker_tries"], result["reward"]) == (1, counting.reward_for(0, 3))


async def test_an_episode_whose_model_fails_is_closed_unscored_and_not_played_again(gym, served):
    scored = served.stack.events("score")
    assert (await gym.post("legacy", [COUNT, FAIL])).status == 500

    await until_usage(served.broker, held_slots=0)
    assert (served.stack.events("score"), gym.model.tries) == (scored, 1)


async def test_an_episode_whose_trainer_has_gone_is_closed_unscored(gym, served):
    scored = served.stack.events("score")
    thinking = asyncio.Event()

    async def think_for_ever():
        thinking.set()
        await asyncio.Event().wait()

    trainer = asyncio.create_task(gym.post("legacy", [COUNT, think_for_ever]))
    await thinking.wait()
    await until_usage(served.broker, held_slots=1)
    trainer.cancel()

    await until_usage(served.broker, held_slots=0)
    assert served.stack.events("score") == scored
