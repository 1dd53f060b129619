"""A source made from a data frame: exported, read back with pandas, and played by Gym's own agent."""

import asyncio
import json
import socket
from types import SimpleNamespace
from urllib.parse import urlsplit

import pandas as pd
import pytest
import uvicorn
from nemo_gym.config_types import BaseServerConfig
from nemo_gym.server_utils import ServerClient
from omegaconf import OmegaConf
from responses_api_agents.simple_agent.app import SimpleAgent, SimpleAgentConfig

from broker.client import Client
from broker.episodes import Kind
from examples import scripted_model
from examples.policy import Call
from tests import ordinary
from tests.stack import Rollout, Stack, assert_masked

PARAMS = "responses_create_params"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("ordinary"))
    try:
        broker = asyncio.run(stack.broker(source=ordinary.SOURCE))
        export = stack.run("gym-facade", "export", "Ordinary", stack.folder, f"--broker={broker.address}")
        code, output = asyncio.run(export)
        assert code == 0, output
        data = stack.folder / "resources_servers/Ordinary/data"
        frames = [pd.read_json(data / f"{split}.jsonl", lines=True) for split in ("train", "test")]
        rows = pd.concat(frames).astype({"index": float, "task_id": float}).to_dict("records")
        for row in rows:
            row[PARAMS]["model"] = "scripted"
        yield SimpleNamespace(broker=broker, facade=asyncio.run(stack.facade(broker)), rows=rows, output=output)
    finally:
        stack.close()


def call_then_answer(prompt, history):
    return "It is 42." if history else Call(prompt, {"number": ordinary.NUMBER})


@pytest.fixture
async def play(exported, gyms_client, session):
    """Has Gym's `simple_agent`, served from this process, play a row."""
    with scripted_model.scripted_model(call_then_answer) as model, socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        ports = {"agent": port, "model": urlsplit(model).port, "facade": urlsplit(exported.facade.url).port}
        servers = {name: {"servers": {name: {"host": "127.0.0.1", "port": each}}} for name, each in ports.items()}
        head = BaseServerConfig(host="127.0.0.1", port=0)
        config = SimpleAgentConfig(
            name="agent",
            host="127.0.0.1",
            port=port,
            entrypoint="app.py",
            model_server={"type": "responses_api_models", "name": "model"},
            resources_server={"type": "resources_servers", "name": "facade"},
        )
        client = ServerClient(head_server_config=head, global_config_dict=OmegaConf.create(servers))
        app = SimpleAgent(config=config, server_client=client).setup_webserver()
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        serving = asyncio.create_task(server.serve([listener]))

        async def run(row):
            reply = await session.post(f"http://127.0.0.1:{port}/run", json=row)
            assert reply.status == 200, await reply.text()
            return await reply.json()

        yield run
        server.should_exit = True
        await serving


def test_each_row_shows_its_own_tasks_tool_and_one_that_would_be_masked_is_left_out(exported):
    tools = [row[PARAMS]["tools"] for row in exported.rows]
    assert [tool["name"] for (tool,) in tools] == ["math.add", "git/log", "la météo", "plain"]
    assert all(tool["parameters"] == {"type": "object", "properties": {}} for (tool,) in tools)
    assert (
        'Left out 1 task(s) whose rows would be masked. The first is task "104": the tool "verify"' in exported.output
    )


async def test_every_exported_row_earns_its_reward(exported, play):
    for row in exported.rows:
        verdict = await play(row)
        assert (verdict["mask_sample"], verdict["reward"]) == (False, pytest.approx(0.7)), verdict["failure_reason"]
        assert sum(verdict["reward_components"].values()) == pytest.approx(verdict["reward"], abs=1e-12)


async def test_a_rollout_that_ends_in_reasoning_is_not_scored_on_its_earlier_remark(exported, play, monkeypatch):
    respond = scripted_model.respond

    def remark_then_trail_off(request, policy):
        response = respond(request, policy)
        if response["output"][0]["type"] == "function_call":
            remark = respond(request, lambda *_: "Maybe 42.")
            return response | {"output": remark["output"] + response["output"]}
        return response | {"output": [{"type": "reasoning", "id": "r", "summary": []}]}

    monkeypatch.setattr(scripted_model, "respond", remark_then_trail_off)
    verdict = await play(exported.rows[0])
    assert "Maybe 42." in json.dumps(verdict["response"])
    assert (verdict["mask_sample"], verdict["reward"]) == (False, 0)


async def test_a_tool_with_a_routes_name_masks_a_rollout_of_gyms_and_serves_a_python_client(exported, play):
    tool = exported.rows[0][PARAMS]["tools"][0] | {"name": "verify"}
    params = {"model": "scripted", "input": [{"role": "user", "content": "verify"}], "tools": [tool]}
    verdict = await play({PARAMS: params, "split": "test", "index": 4})
    assert_masked(verdict, Kind.ENVIRONMENT_ERROR, '"verify" cannot be called')

    async with Client(exported.broker.address) as client, client.play("", "test", 4) as episode:
        assert (await episode.call("verify", {"number": 1})).text == "1"


async def test_a_row_with_chat_completions_tools_plays_and_an_integer_past_64_bits_is_kept(exported, session):
    tools = [{"type": "function", "function": {"name": "plain"}}]
    rollout = await Rollout(session, exported.facade, exported.rows[3] | {PARAMS: {"tools": tools}}).seed()
    assert await rollout.call("plain", {"number": 2**100 + 1}) == str(2**100 + 1)
    assert (await rollout.verify())["mask_sample"] is False
