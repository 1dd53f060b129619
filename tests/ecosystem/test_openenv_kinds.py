"""One OpenEnv environment of each kind, exported with `--tasks` and played by one run of the real Gym."""

import asyncio
import json

import pytest

from examples.policy import Call
from examples.real_gym import read_rows, running_gym
from examples.scripted_model import scripted_model
from tests.ecosystem.gym_runs import rewards

pytestmark = pytest.mark.timeout(1200)

KINDS = {
    "quiz": "step",
    "unseeded": "step",
    "own-call": "answer",
    "tool-quiz": "answer",
}
"""Actions with a seed, actions that ignore it, MCP by `tools/list` alone, and ordinary MCP. Each with its tool."""
TYPED = "quiz"


def policy(prompt, history):
    """A wrong sum and then the right one, which earns 0.75. The instructions are the tool's name."""
    tool, _, rest = prompt.partition("\n\n")
    if "`observe`" in rest and not history:
        return Call("observe", {})
    first = json.loads(history[0].output if "`observe`" in rest else rest)
    totals = [-1, sum(first.get("metadata", first)["numbers"])]
    tries = sum(step.tool == tool for step in history)
    return Call(tool, {"total": totals[tries]}) if tries < len(totals) else "Done."


async def test_the_real_gym_scores_the_exported_rows_of_each_kind(stack, openenv_server, tmp_path):
    sources = [f"{name}={openenv_server.url}/{name}" for name in KINDS]
    broker = await stack.broker(*sources, "--workers=1", "--capacity=8", source=None)
    root = tmp_path / "root"
    flags = [f"--broker={broker.address}", "--tasks=3"]
    exports = (stack.run("gym-facade", "export", name, root, *flags, f"--instructions={KINDS[name]}") for name in KINDS)
    for status, said in await asyncio.gather(*exports):
        assert status == 0, said

    folders = {name: f"resources_servers/{name}" for name in KINDS}
    flows = {name: f"{name}_typed" if name == TYPED else name for name in KINDS}
    configs = [f"{folders[name]}/configs/{flows[name]}.yaml" for name in KINDS]
    legacy = [row for name in KINDS if name != TYPED for row in read_rows(root / folders[name] / "data/train.jsonl")]
    typed = read_rows(root / folders[TYPED] / "data/typed/train.jsonl")
    with (
        scripted_model(policy) as model,
        running_gym(root, configs, model, prebuilt=list(folders.values())) as gym,
    ):
        routes = f"+environment_server_routes={{{TYPED}:{TYPED}_typed_environment_server}}"
        rollouts = gym.collect(legacy + typed, routes).rollouts
    assert [list(rewards([rollout]).values()) for rollout in rollouts] == [[0.75]] * 12
