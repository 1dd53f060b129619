"""The workshop through one run of the newest Gym, with rewards held against AgentEnv's own episode API.

Gym launches four exported servers, and builds the environments of the first two:

- `own` runs a broker of its own.
- `shared` dials a broker that has the workshop as a folder.
- `served` dials the same broker, which also has it behind `agent_env.openenv.build_app`.
- `released` is a folder that the first release exported, whose agent is Gym's own.

The last test stops Gym. Older Gyms are in test_packaging.py.
"""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import yaml

from examples.real_gym import read_rows, running_gym
from examples.scripted_model import scripted_model
from gym_facade.export.names import Names
from tests.bundles import workshop_copy
from tests.ecosystem.gym_runs import EVAL_TASKS, Gate, frozen, kill_own_workers, rewards, tries, uv_cache
from tests.stack import Rollout, Stack, status, until, until_usage
from tests.upstreams import ROOT, bundle_server

pytestmark = pytest.mark.timeout(1200)

SERVERS = ("own", "shared", "served", "released")
TYPED_ROUTE = "+environment_server_routes={own:own_typed_environment_server}"


def processes_in(folder):
    return [process for process in psutil.process_iter(["cwd"]) if (process.info["cwd"] or "").startswith(str(folder))]


def end_processes_in(folder):
    """Stock AgentEnv leaves its environments running when it is killed."""
    for process in processes_in(folder):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class World:
    async def start(self, folder, closing):
        self.root = folder / "root"
        self.gate = Gate()
        self.own_tmp = folder / "own-tmp"
        self.own_tmp.mkdir()
        self.kept_runs = folder / "state/episode-broker/exported-servers"
        stock_tmp = folder / "stock-tmp"
        stock_tmp.mkdir()
        closing.callback(end_processes_in, stock_tmp)
        self.openenv = closing.enter_context(bundle_server(capacity=16, environment={"TMPDIR": str(stock_tmp)}))
        self.stack = stack = Stack(folder)
        closing.callback(stack.close)

        workshop = workshop_copy(self.root / "workshop")
        sources = [f"shared={workshop}", f"served={self.openenv.url}"]
        self.broker = await stack.broker(
            *sources, "--reward=value", "--replay", "--capacity=16", "--workers=1", source=None
        )
        for source, *options in (
            (workshop, "--name=own", "--reward=value"),
            ("shared", f"--broker={self.broker.address}"),
            ("served", f"--broker={self.broker.address}"),
        ):
            code, output = await stack.run("gym-facade", "export", source, self.root, *options)
            assert code == 0, output
        shutil.copytree(ROOT / "tests/gym_facade/fixtures/export-1", self.root / "resources_servers/released")

        configs = [f"resources_servers/{name}/configs/{name}.yaml" for name in SERVERS]
        configs.append("resources_servers/own/configs/own_typed.yaml")
        model = closing.enter_context(scripted_model(self.gate))
        environment = {
            "XDG_STATE_HOME": str(folder / "state"),
            "TMPDIR": str(self.own_tmp),
            "UV_CONSTRAINT": str(ROOT / "constraints.txt"),
            "PYTHONDONTWRITEBYTECODE": "",  # uv compiles nothing, so each process would do it all again
        }
        prebuilt = ["resources_servers/served", "resources_servers/released"]
        prebuilt += [Names("own").agent_folder, Names("own").environment_folder, Names("shared").agent_folder]
        self.gym = closing.enter_context(
            running_gym(self.root, configs, model, uv_cache(), prebuilt=prebuilt, environment=environment)
        )

    def rows(self, server, data="eval"):
        return read_rows(self.root / f"resources_servers/{server}/data/{data}.jsonl")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with contextlib.ExitStack() as closing:
        started = World()
        asyncio.run(started.start(tmp_path_factory.mktemp("gym"), closing))
        yield started


@pytest.fixture(scope="module")
def reference():
    command = [sys.executable, "-m", "examples.reference", "day-00", "day-01", *EVAL_TASKS]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


@pytest.fixture(scope="module")
def legacy(world):
    """Each server's rows, and then one that names the wrong task."""
    rows = [*world.rows("own"), *world.rows("shared"), *world.rows("served"), *world.rows("released", "all")]
    return world.gym.collect([*rows, rows[0] | {"task_id": "day-99"}])


@pytest.fixture(scope="module")
def typed(world):
    rows = world.rows("own", "typed/eval")[:4]
    rows[-1]["task_id"]["task_id"] = rows[-1]["task_input"]["task_data"]["task_id"] = "day-99"
    return world.gym.collect(rows, TYPED_ROUTE)


def through(server, rollouts):
    return [rollout for rollout in rollouts if rollout["agent_ref"]["name"].startswith(server)]


@pytest.mark.parametrize("server", SERVERS)
def test_every_reward_is_agentenvs_own(legacy, reference, server):
    tasks = ["day-00", "day-01"] if server == "released" else EVAL_TASKS
    assert rewards(through(server, legacy.rollouts[:-1])) == {task: reference[task] for task in tasks}
    assert len(set(reference.values())) >= 4


def test_the_typed_flow_gives_the_same_rewards(typed, reference):
    assert rewards(typed.rollouts[:-1]) == {task: reference[task] for task in EVAL_TASKS[:3]}


def test_agentenv_is_in_the_brokers_environment_and_gym_in_the_servers(world):
    venv = world.gym.ground.venv_of("resources_servers/own")
    assert {"nemo-gym", "agentenv-framework"} & frozen(venv).keys() == {"nemo-gym"}
    assert {"nemo-gym", "agentenv-framework"} & frozen(venv / "brokers/own").keys() == {"agentenv-framework"}


@pytest.mark.parametrize("flow", ["legacy", "typed"])
def test_a_masked_rollout_comes_through_with_both_flags(request, flow):
    masked = request.getfixturevalue(flow).rollouts[-1]
    assert (masked["mask_sample"], masked["instance_config"]["mask_sample"], masked["reward"]) == (True, True, 0)
    assert masked["failure_kind"] == "episode_broker:bad_row" and "day-99" in masked["failure_reason"]
    assert masked["broker_tries"] == 1


@pytest.mark.parametrize("flow", ["legacy", "typed"])
def test_aggregate_metrics_arrive_without_the_masked_rollout(request, flow):
    collected = request.getfixturevalue(flow)
    unmasked = collected.rollouts[:-1]
    scored = rewards(through("own", unmasked) if flow == "legacy" else unmasked).values()
    (agent,) = through("own", collected.metrics)
    assert agent["key_metrics"]["mean/reward"] == pytest.approx(sum(scored) / len(scored))
    assert "mean/index" not in agent["key_metrics"]


@pytest.mark.parametrize(("data", "routing"), [("eval", []), ("typed/eval", [TYPED_ROUTE])], ids=["legacy", "typed"])
async def test_with_no_setting_every_rollout_is_scored_although_the_workers_die(world, reference, data, routing):
    async with world.gate.holding(world.gym, world.rows("own", data)[:4], *routing) as collecting:
        await kill_own_workers(world.gym, "own")

    collected = await collecting
    assert rewards(collected.rollouts) == {task: reference[task] for task in EVAL_TASKS[:4]}
    assert tries(collected.rollouts) == [2] * 4
    assert collected.metrics[0]["key_metrics"]["mean/broker_tries"] == 2


async def test_rollouts_outlive_the_death_of_a_worker_an_openenv_server_and_the_servers_own_broker(world, reference):
    rows = [row for server in ("own", "shared", "served") for row in world.rows(server)[:2]]
    before = [await until_usage(world.broker, bundle, held_slots=0) for bundle in (0, 1)]
    async with world.gate.holding(world.gym, rows) as collecting:
        (worker,) = (each["pid"] for each in (await status(world.broker))["workers"] if each["bundle"] == "shared")
        os.kill(worker, signal.SIGKILL)
        world.openenv.kill()
        world.openenv.start()
        own = processes_in(world.root / "resources_servers/own")
        (own_broker,) = (process for process in own if "broker.cli.private" in process.cmdline())
        own_broker.kill()

    rollouts = (await collecting).rollouts
    assert rewards(rollouts).keys() == set(EVAL_TASKS[:2])
    assert [rollout["reward"] for rollout in rollouts] == [reference[row["task_id"]] for row in rows]
    assert tries(rollouts) == [1] * len(rows)
    for bundle in (0, 1):
        after = await until_usage(world.broker, bundle, held_slots=0)
        assert after["replays"] - before[bundle]["replays"] >= 2


async def test_when_gym_stops_the_servers_own_broker_leaves_only_its_journal(world, session):
    async with session.get(f"http://127.0.0.1:{world.gym.head_port}/global_config_dict_yaml") as reply:
        config = yaml.safe_load(await reply.json())
    assert config["global_aiohttp_connector_limit_per_host"] == 0
    port = config["own_resources_server"]["resources_servers"]["own"]["port"]
    rollout = await Rollout(session, f"http://127.0.0.1:{port}", world.rows("own")[0]).seed()
    assert "jobs" in await rollout.call("view")
    assert processes_in(world.kept_runs)

    assert not world.gym.session.stop()

    await until(lambda: not processes_in(world.root) + processes_in(world.kept_runs), "the end of every process")
    assert not [path for path in world.own_tmp.iterdir() if path.name.startswith(("episode-broker-", "eb-"))]
    (journal,) = world.kept_runs.glob("own-*/journal.sqlite")
    assert f"its journal is kept in {journal.parent}" in world.gym.session.output
