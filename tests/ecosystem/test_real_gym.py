"""The workshop through one run of the real Gym, with rewards held against AgentEnv's own episode API.

Gym launches three exported servers: `own` runs a broker of its own, while `shared` and `served` dial one that has the
workshop as a folder and behind `agent_env.openenv.build_app`. The last test stops Gym.
"""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import yaml

from examples.policy import next_action
from examples.real_gym import read_rows, running_gym
from examples.scripted_model import scripted_model
from tests.bundles import WORKSHOP
from tests.stack import Rollout, Stack, is_running, status, until, until_usage
from tests.upstreams import ROOT, bundle_server

pytestmark = pytest.mark.timeout(1200)


class Gate:
    """The scripted policy, which can be made to stop and think in the middle of its second turn."""

    def __init__(self):
        self.open, self.waiting = threading.Event(), []
        self.open.set()

    def __call__(self, prompt, history):
        if history and history[-1][0] == "end_turn" and not self.open.is_set():
            self.waiting.append(prompt)
            self.open.wait()
        return next_action(prompt, history)

    @contextlib.contextmanager
    def closed(self):
        self.waiting.clear()
        self.open.clear()
        try:
            yield
        finally:
            self.open.set()


def processes_in(folder):
    return [process for process in psutil.process_iter(["cwd"]) if (process.info["cwd"] or "").startswith(str(folder))]


def end_processes_in(folder):
    """Stock AgentEnv leaves its environments running when it is killed."""
    for process in processes_in(folder):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class World:
    async def start(self, folder, closing):
        self.root, self.gate = folder / "root", Gate()
        self.own_tmp, stock_tmp = folder / "own-tmp", folder / "stock-tmp"
        self.own_tmp.mkdir()
        stock_tmp.mkdir()
        closing.callback(end_processes_in, stock_tmp)
        self.openenv = closing.enter_context(bundle_server(capacity=16, environment={"TMPDIR": str(stock_tmp)}))
        self.stack = stack = Stack(folder)
        closing.callback(stack.close)

        sources = [f"shared={WORKSHOP}", f"served={self.openenv.url}"]
        self.broker = await stack.broker(
            *sources, "--reward=value", "--replay", "--capacity=16", "--workers=1", source=None
        )
        for source, *options in (
            (WORKSHOP, "--name=own", "--reward=value"),
            ("shared", f"--broker={self.broker.address}"),
            ("served", f"--broker={self.broker.address}"),
        ):
            code, output = await stack.run("gym-facade", "export", source, self.root, *options)
            assert code == 0, output

        configs = [f"resources_servers/{name}/configs/{name}.yaml" for name in ("own", "shared", "served")]
        configs.append("resources_servers/own/configs/own_typed.yaml")
        model = closing.enter_context(scripted_model(self.gate))
        environment = {"XDG_STATE_HOME": str(folder / "state"), "TMPDIR": str(self.own_tmp)}

        self.gym = closing.enter_context(running_gym(self.root, configs, model, environment=environment))

    def rows(self, server, data="all"):
        return read_rows(self.root / f"resources_servers/{server}/data/{data}.jsonl")

    def collect(self, rows):
        return self.gym.collect(rows, "--agent", rows[0]["agent_ref"]["name"])


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with contextlib.ExitStack() as closing:
        started = World()
        asyncio.run(started.start(tmp_path_factory.mktemp("gym"), closing))
        yield started


@pytest.fixture(scope="module")
def reference():
    return json.loads(subprocess.check_output([sys.executable, "-m", "examples.reference"], cwd=ROOT))


@pytest.fixture(scope="module")
def legacy(world):
    """Every task, and then a row that names the wrong one."""
    rows = world.rows("own")
    return world.collect([*rows, rows[0] | {"task_id": "day-99"}])


@pytest.fixture(scope="module")
def typed(world):
    rows, wrong = world.rows("own", "typed/eval"), world.rows("own", "typed/eval")[0]
    wrong["task_id"]["task_id"] = wrong["task_input"]["task_data"]["task_id"] = "day-99"
    return world.gym.collect([*rows, wrong], "+environment_server_routes={own:own_typed_environment_server}")


def rewards(rollouts):
    """By task. None of them may be masked."""
    assert not [rollout["failure_reason"] for rollout in rollouts if rollout["mask_sample"]]
    assert not any(rollout["instance_config"]["mask_sample"] for rollout in rollouts)
    return {rollout["task_id"]: rollout["reward"] for rollout in rollouts}


def test_every_reward_of_the_bundle_is_agentenvs_own(legacy, reference):
    assert rewards(legacy.rollouts[:-1]) == reference
    assert len(reference) == 32 and len(set(reference.values())) >= 8


def test_every_reward_through_build_app_is_agentenvs_own(world, reference):
    assert rewards(world.collect(world.rows("served")).rollouts) == reference


def test_the_typed_flow_gives_the_legacy_flows_rewards(world, legacy, typed):
    expected = rewards(legacy.rollouts[:-1])
    assert rewards(typed.rollouts[:-1]) == {
        row["task_id"]: expected[row["task_id"]] for row in world.rows("own", "eval")
    }


@pytest.mark.parametrize("flow", ["legacy", "typed"])
def test_a_masked_rollout_comes_through_with_both_flags(request, flow):
    masked = request.getfixturevalue(flow).rollouts[-1]
    assert (masked["mask_sample"], masked["instance_config"]["mask_sample"], masked["reward"]) == (True, True, 0)
    assert masked["failure_kind"] == "episode_broker:bad_row" and "day-99" in masked["failure_reason"]


@pytest.mark.parametrize("flow", ["legacy", "typed"])
def test_aggregate_metrics_arrive_without_the_masked_rollout(request, flow):
    collected = request.getfixturevalue(flow)
    scored = rewards(collected.rollouts[:-1]).values()
    (agent,) = collected.metrics
    assert agent["key_metrics"]["mean/reward"] == pytest.approx(sum(scored) / len(scored))


@pytest.mark.parametrize("victim", ["worker", "openenv", "broker"])
async def test_rollouts_outlive_a_kill_in_mid_play(world, reference, victim):
    server, bundle = ("served", 1) if victim == "openenv" else ("shared", 0)
    rows = world.rows(server)[:3]
    before = await until_usage(world.broker, bundle, held_slots=0)
    with world.gate.closed():
        collecting = asyncio.create_task(asyncio.to_thread(world.collect, rows))
        await until(lambda: len(world.gate.waiting) == len(rows) or collecting.done(), "the second turn")
        assert not collecting.done()
        if victim == "worker":
            (pid,) = (each["pid"] for each in (await status(world.broker))["workers"] if each["bundle"] == server)
            os.kill(pid, signal.SIGKILL)
        elif victim == "openenv":
            world.openenv.kill()
            world.openenv.start()
        else:
            await world.broker.kill()
            world.broker.start()

    assert rewards((await collecting).rollouts) == {row["task_id"]: reference[row["task_id"]] for row in rows}
    if victim != "broker":  # whose workers keep their episodes
        after = await until_usage(world.broker, bundle, held_slots=0)
        assert after["replays"] - before["replays"] >= len(rows)


async def test_when_gym_stops_the_servers_own_broker_leaves_nothing_behind(world, session):
    async with session.get(f"http://127.0.0.1:{world.gym.head_port}/global_config_dict_yaml") as reply:
        config = yaml.safe_load(await reply.json())
    assert config["global_aiohttp_connector_limit_per_host"] == 0
    port = config["own_resources_server"]["resources_servers"]["own"]["port"]
    rollout = await Rollout(session, f"http://127.0.0.1:{port}", world.rows("own")[0]).seed()
    assert "jobs" in await rollout.call("view")
    (server, *family), sandboxes = processes_in(world.root / "resources_servers/own"), processes_in(world.own_tmp)
    assert family and sandboxes

    gym = next(process for process in server.parents() if process.ppid() == os.getpid())
    gym.send_signal(signal.SIGINT)  # not through the runner, which would itself end whatever is left

    await until(lambda: not any(is_running(each.pid) for each in (gym, server, *family, *sandboxes)), "their end")
    assert not [path for path in world.own_tmp.iterdir() if path.name.startswith(("episode-broker-", "eb-"))]
