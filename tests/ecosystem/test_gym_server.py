"""One of Gym's own servers behind the broker, played by the real Gym with the agent that its config names."""

import json

import pytest

from examples.policy import Call
from examples.real_gym import running_gym
from examples.scripted_model import scripted_model
from tests.upstreams import gym_data, gym_server

pytestmark = pytest.mark.timeout(1200)

SERVER = "single_step_tool_use_with_argument_comparison"
AGENT = "tool_simulation_agent"
"""It never seeds, and runs none of the model's calls."""


async def test_an_agent_that_never_seeds_is_scored_by_the_server(stack, tmp_path):
    rows = gym_data(SERVER)
    expected = rows[0]["expected_action"]
    call = Call(expected["name"], json.loads(expected["arguments"]))
    root = tmp_path / "root"
    folder = "resources_servers/steps"
    config = root / folder / "configs/steps.yaml"
    with gym_server(SERVER, tool_call_comparator_config={"word_count_similarity_threshold": 0.1}) as server:
        broker = await stack.broker("--capacity=2", source=f"steps=gym+{server.url}")
        status, said = await stack.run("gym-facade", "export", "steps", root, f"--broker={broker.address}")
        assert status == 0, said
        config.write_text(config.read_text().replace("    steps_retry:", f"    {AGENT}:"))
        with (
            scripted_model(lambda *_: call) as model,
            running_gym(root, [config], model, prebuilt=[folder, f"responses_api_agents/{AGENT}"]) as gym,
        ):
            agent = {"agent_ref": {"type": "responses_api_agents", "name": "steps_simple_agent"}}
            collected = gym.collect([row | agent for row in rows])

    assert [(each["reward"], each["mask_sample"]) for each in collected.rollouts] == [(1, False), *[(0, False)] * 4]
    assert collected.rollouts[0]["category"] == "A tool call that matches the expected tool call was found"
    assert collected.metrics[0]["key_metrics"]["mean/reward"] == 0.2
