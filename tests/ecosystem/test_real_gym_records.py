"""What can be done with the rollouts file that the real Gym wrote: read an episode, and score it all anew."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest

from broker.client import Client
from examples.real_gym import read_rows, running_gym
from examples.scripted_model import scripted_model
from tests.bundles import workshop_copy
from tests.ecosystem.gym_runs import rewards
from tests.stack import Stack

pytestmark = pytest.mark.timeout(1200)

SERVER = "resources_servers/workshop"
TYPED_ROUTE = "+environment_server_routes={workshop:workshop_typed_environment_server}"


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("records"))
    root = stack.folder / "root"
    workshop = workshop_copy(root / "workshop")

    async def exported_broker():
        broker = await stack.broker(workshop, "--reward=value", "--replay", "--workers=1", source=None)
        code, output = await stack.run("gym-facade", "export", "workshop", root, f"--broker={broker.address}")
        assert code == 0, output
        return broker

    with contextlib.closing(stack), scripted_model() as model:
        broker = asyncio.run(exported_broker())
        configs = [f"{SERVER}/configs/workshop.yaml", f"{SERVER}/configs/workshop_typed.yaml"]
        with running_gym(root, configs, model, prebuilt=[SERVER]) as gym:
            rows = read_rows(root / SERVER / "data/eval.jsonl")
            legacy = gym.collect(rows)
            typed = gym.collect(read_rows(root / SERVER / "data/typed/eval.jsonl")[:3], TYPED_ROUTE)
            yield SimpleNamespace(**locals())


@pytest.mark.parametrize("flow", ["legacy", "typed"])
async def test_one_command_on_a_line_shows_what_the_model_saw_and_how_it_was_scored(world, flow):
    path = getattr(world, flow).path
    rollout = read_rows(path)[1]
    code, shown = await world.stack.run("episode-broker", "episodes", f"{path}:2", f"--broker={world.broker.address}")
    assert code == 0, shown
    *items, last_reply = rollout["response"]["output"]
    seen = [message["content"] for message in rollout["responses_create_params"]["input"]]
    seen += [item.get("output") or f"{item['name']}(" for item in items]
    seen += [last_reply["content"][0]["text"], f"reward {rollout['reward']:g}", "score report 1"]
    assert len(seen) > 15
    for line in "\n".join(seen).splitlines():
        assert line in shown
        shown = shown.partition(line)[2]
    assert "But the trainer" not in shown


def test_with_no_change_reverify_gives_the_same_rewards(world):
    """In the typed flow, so that the two runs of it cover both."""
    assert rewards(world.gym.reverify(world.typed)) == rewards(world.typed.rollouts)


async def test_after_a_verifier_is_changed_reverify_gives_what_fresh_plays_get(world):
    verifier = world.workshop / "artifacts/value/verify.py"
    verifier.write_text(verifier.read_text().replace('job["value"]', 'job["hours"]'))
    await Client(world.broker.address).reload()

    again = world.gym.reverify(world.legacy)
    _, printed = await world.stack.run("episode-broker", "tasks", "--json", f"--broker={world.broker.address}")
    fresh = world.gym.collect(world.rows).rollouts

    def calls(rollouts):
        return [[(item.get("name"), item.get("arguments")) for item in each["response"]["output"]] for each in rollouts]

    assert calls(fresh) == calls(world.legacy.rollouts)
    assert rewards(again) == rewards(fresh) != rewards(world.legacy.rollouts)
    assert sum(json.loads(line)["plays"] for line in printed.splitlines()) == len(world.rows) + 3
