"""Containers through the real Gym, from a broker of root's and from one of an ordinary user's."""

import asyncio
import os
import tempfile
from pathlib import Path

import pytest

from examples import ledger_policy
from examples.policy import Call
from examples.ports import free_port
from examples.real_gym import read_rows, running_gym
from examples.scripted_model import scripted_model
from tests.ecosystem.gym_runs import rewards
from tests.other_user import needs_root
from tests.sandbox.container.bundles import two_stage_notebook
from tests.sandbox.container.images import cache_with_base
from tests.sandbox.fork.notebook import LEDGER
from tests.sandbox.ordinary_user import as_ordinary_user
from tests.stack import BIN

pytestmark = [needs_root, pytest.mark.timeout(1200)]


def policy(prompt, history):
    """In the notebook, it writes what a program from `apt-get` has worked out."""
    if prompt != "Write a number.":
        return ledger_policy.next_action(prompt, history)
    match history:
        case []:
            return Call("shell", {"command": "echo 3*4 | bc"})
        case [(_, _, output)]:
            return Call("write", {"text": output.removeprefix("0 ")})
    return "Done."


@pytest.fixture
def home():
    """Outside the folders of pytest, which only root may enter."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


async def test_two_stages_play_for_root_and_an_ordinary_user_and_the_ledger_scores_as_under_fork(
    container_cache, home, stack, tmp_path
):
    notebook = two_stage_notebook(home / "notebook")
    config = tmp_path / "broker.toml"
    bundles = {"roots": (notebook, "container"), "contained": (LEDGER, "container"), "forked": (LEDGER, "fork")}
    config.write_text(
        "".join(f'[bundles.{name}]\nsource = "{s}"\nsandbox = "{kind}"\n' for name, (s, kind) in bundles.items())
    )
    ordinary = as_ordinary_user(home)
    (home / "cache").mkdir()
    (home / "cache").chmod(0o777)
    variables = cache_with_base(home / "cache", os.environ, ordinary) | {"XDG_STATE_HOME": f"{home}/state"}
    serve = "serve", f"users={notebook}", "--sandbox=container", "--workers=1", f"--listen=127.0.0.1:{free_port()}"
    users = stack.start(*ordinary, BIN / "episode-broker", *serve, env=variables)
    roots = stack.start("episode-broker", "serve", f"--config={config}", "--workers=1", "--listen=127.0.0.1:0")
    brokers = dict.fromkeys(bundles, await roots.listening(patience=600)) | {
        "users": await users.listening(patience=600)
    }

    root = tmp_path / "root"
    rows = {}
    for name, broker in brokers.items():
        status, output = await stack.run("gym-facade", "export", name, root, f"--broker={broker.address}")
        assert status == 0, output
        rows[name] = read_rows(root / f"resources_servers/{name}/data/all.jsonl")[:8]
    servers = [f"resources_servers/{name}" for name in brokers]
    configs = [f"resources_servers/{name}/configs/{name}.yaml" for name in brokers]

    def collect():
        with scripted_model(policy) as model, running_gym(root, configs, model, prebuilt=servers) as gym:
            return gym.collect([row for each in rows.values() for row in each]).rollouts

    rollouts = await asyncio.to_thread(collect)
    earned = {name: rewards([each for each in rollouts if each["agent_ref"]["name"].startswith(name)]) for name in rows}
    assert earned["roots"] == earned["users"] == {"jot": 0.12, "read": 1.0}  # 4212, of which AgentEnv counts 100
    assert earned["contained"] == earned["forked"]
    assert len(set(earned["forked"].values())) >= 4
