"""With one scripted model, `eval` and the real Gym give equal rewards."""

import asyncio

import pytest

from examples.policy import Call, next_action
from examples.real_gym import read_rows, running_gym
from examples.scripted_model import scripted_model
from tests.bundles import WORKSHOP
from tests.ecosystem.gym_runs import rewards
from tests.evaluation.chat import bisect, eval_of, lines_of
from tests.sources.classes.plays import GUESS
from tests.sources.harbor.tasks import EXAMPLE, solver

pytestmark = pytest.mark.timeout(1200)


def policy(prompt, history):
    """It leaves one of the terminal's tasks undone."""
    if "jobs worth" in prompt:
        return next_action(prompt, history)
    if prompt.startswith("Find my number"):
        return bisect(prompt, history)
    if prompt.startswith("Use your tools"):
        return Call("add", {"amount": 1}) if len(history) < 3 else "Done."
    return "No." if "spans" in prompt else solver(prompt, history)


async def test_the_rewards_are_equal_for_each_kind_of_source(container_cache, stack, openenv_server, tmp_path):
    sources = {
        "workshop": (WORKSHOP, "eval", ["--reward=value"]),
        "counter": (f"{openenv_server.url}/counter", "train", ["--tasks=6"]),
        "terminal": (f"harbor:{EXAMPLE}", "all", []),
        "guess": (GUESS, "train", []),
    }
    root = tmp_path / "root"
    rows, ours = {}, {}
    with scripted_model(policy) as model:
        for name, (source, split, flags) in sources.items():
            code, output = await stack.run("gym-facade", "export", source, root, f"--name={name}", *flags)
            assert code == 0, output
            rows[name] = read_rows(root / f"resources_servers/{name}/data/{split}.jsonl")
            out = tmp_path / f"{name}.jsonl"
            code, output = await stack.run(
                *eval_of(source, model, f"--split={split}", f"--out={out}", *flags), patience=600
            )
            assert code == 0, output
            ours[name] = lines_of(out)

        def collect():
            servers = [f"resources_servers/{name}" for name in sources]
            configs = [f"resources_servers/{name}/configs/{name}.yaml" for name in sources]
            no_venvs = [
                f"++{name}_resources_server.resources_servers.{name}.broker_requirements=null" for name in sources
            ]
            with running_gym(root, configs, model, *no_venvs, prebuilt=servers, environment=stack.environment) as gym:
                return gym.collect([row for each in rows.values() for row in each]).rollouts

        gyms = await asyncio.to_thread(collect)

    def played(rollouts):
        assert rewards(rollouts)
        return [(each["responses_create_params"]["input"][-1]["content"], each["reward"]) for each in rollouts]

    for name in sources:
        assert played(ours[name]) == played([each for each in gyms if each["agent_ref"]["name"].startswith(name)])
        assert any(each["reward"] for each in ours[name]), name
    assert [each["reward"] for each in ours["terminal"]] == [1, 1, 0, 1]
