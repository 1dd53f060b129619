"""A config's bundles as one run of the real Gym, and what the next run makes of Gym's own files."""

import asyncio
import json
import re
import shutil

import pytest

from broker.client import Client
from examples.policy import next_action
from examples.real_gym import read_rows, running_gym
from examples.scripted_model import scripted_model
from tests.bundles import WORKSHOP
from tests.evaluation.chat import bisect
from tests.sources.classes.plays import GUESS

pytestmark = pytest.mark.timeout(1200)

SERVER = "resources_servers/mix"
CONFIG = f"""
[bundles.guess]
source = "guess.py"

[bundles.workshop]
source = "{WORKSHOP}"
reward = "value=0.8,report=0.2"
workers = 1
weight = 3
"""


def policy(prompt, history):
    return (bisect if prompt.startswith("Find my number") else next_action)(prompt, history)


async def test_two_bundles_share_one_broker_and_their_components_in_either_flow(stack):
    root = stack.folder / "root"
    (root / "own").mkdir(parents=True)
    shutil.copy(GUESS, root / "own")
    config = root / "own/mix.toml"
    config.write_text(CONFIG)
    code, output = await stack.run("gym-facade", "export", config, root)
    assert code == 0, output
    [route] = re.findall(r"'(\+environment_server_routes=.*?)'", output)
    configs = [f"{SERVER}/configs/mix.yaml", f"{SERVER}/configs/mix_typed.yaml"]
    no_venv = "++mix_guess_resources_server.resources_servers.mix.broker_requirements=null"

    def collect():
        with (
            scripted_model(policy) as model,
            running_gym(root, configs, model, no_venv, prebuilt=[SERVER], environment=stack.environment) as gym,
        ):
            legacy = gym.collect(read_rows(root / SERVER / "data/train.jsonl")[:4])
            typed = gym.collect(read_rows(root / SERVER / "data/typed/train.jsonl")[:4], route)
            [address] = re.findall(r"its own broker is at (\S+)", gym.session.output)
            bundles = asyncio.run(Client(address).status())["bundles"]
            files = [shutil.copy(each.path, root / f"{number}.jsonl") for number, each in enumerate([legacy, typed])]
            return legacy.rollouts, typed.rollouts, bundles, files

    legacy, typed, bundles, files = await asyncio.to_thread(collect)
    assert {each["name"]: each["usage"]["scored"] for each in bundles} == {"guess": 2, "workshop": 6}
    assert len({job["name"] for each in bundles for job in each["jobs"]}) == 1
    assert [each["reward"] for each in legacy] == [each["reward"] for each in typed]
    for rollout in (*legacy, *typed):
        components = rollout["reward_components"]
        assert components.keys() == {"value", "report", "rest"}
        assert sum(components.values()) == pytest.approx(rollout["reward"]) and rollout["reward"] > 0

    chats = []
    for path in files:
        code, output = await stack.run("gym-facade", "export", config, root, f"--learnable={path}", "--min-plays=1")
        assert (code, re.findall(r"Dropped (\d+)", output)) == (0, ["1", "3"]), output
        code, output = await stack.run("episode-broker", "sft", path, "--min-reward=0")
        *lines, account, _ = output.splitlines()
        assert (code, account) == (0, "Kept 4 rollouts of 4 tasks.")
        chats.append(sorted(lines))
    assert chats[0] == chats[1]
    assert all(json.loads(line)["messages"][-2]["role"] == "tool" for line in chats[0])
