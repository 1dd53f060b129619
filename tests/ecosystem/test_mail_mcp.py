"""AgentEnv's own `mail-mcp`, which expects Docker and the gateway, through the real Gym with neither."""

import json
import shutil
from pathlib import Path

import agent_env

from examples.policy import Call
from examples.real_gym import read_rows, running_gym
from examples.scripted_model import scripted_model
from tests.ecosystem.gym_runs import rewards
from tests.sandbox.fork.caches import shared_cache

SERVER = "resources_servers/mail"
QUERIES = {"invoice": "Find the invoice.", "lunch": "Find the lunch."}


def mail_bundle(folder):
    """As installed, with tasks that prompt an agent. Half the reward is its own verifier's, and half the reply's."""
    shutil.copytree(Path(agent_env.__file__).parent / "examples/mail-mcp", folder)
    deploy, verifier = json.loads((folder / "tasks/smoke.json").read_text())
    agent = {"id": "agent", "type": "deploy_agent", "env_ids": ["mail"]}
    criteria = [{"type": "response_contains", "needles": ["INV-1042"]}]
    reply = {"id": "reply", "type": "agent_prompt_response_verifier", "prompt_id": "ask", "criteria": criteria}
    for name, text in QUERIES.items():
        prompt = {"id": "ask", "type": "prompt_agent", "prompt_id": "ask", "prompt": text}
        (folder / f"tasks/{name}.json").write_text(json.dumps([deploy, agent, prompt, verifier, reply]))
    return folder


def search_and_tell(prompt, history):
    [query] = [query for query, text in QUERIES.items() if text == prompt]
    return history[0].output if history else Call("search_emails", {"query": query})


def collect(root, environment):
    rows = read_rows(root / SERVER / "data/all.jsonl")
    assert [tool["name"] for tool in rows[0]["responses_create_params"]["tools"]] == ["search_emails", "end_turn"]
    with (
        scripted_model(search_and_tell) as model,
        running_gym(root, [f"{SERVER}/configs/mail.yaml"], model, prebuilt=[SERVER], environment=environment) as gym,
    ):
        return gym.collect(rows, "--agent", rows[0]["agent_ref"]["name"]).rollouts


async def test_mail_mcp_is_exported_and_plays_through_gym_with_no_docker(stack, tmp_path_factory):
    environment = shared_cache(tmp_path_factory) | {"XDG_STATE_HOME": str(stack.folder / "state")}
    root = stack.folder / "gym"
    flags = "--sandbox=fork", "--reward=finds-the-invoice=0.5,reply=0.5"

    code, output = await stack.run(
        "gym-facade", "export", mail_bundle(stack.folder / "mail"), root, *flags, env=environment
    )
    assert code == 0, output
    rollouts = collect(root, environment)

    assert rewards(rollouts) == {"invoice": 1, "lunch": 0.5}
    assert "Pizza at noon" in json.dumps(rollouts[1]["response"])
