"""The terminal example through the real Gym: from an export with a broker of its own, and from Ray's workers."""

import asyncio
import itertools

import pytest

from broker.client import Client
from broker.sources.harbor.listing import read_splits
from examples.real_gym import read_rows, running_gym
from examples.scripted_model import scripted_model
from tests.ecosystem.gym_runs import rewards
from tests.sources.harbor.tasks import EXAMPLE, solver
from tests.workers.ray_cluster import ray_cluster

pytestmark = pytest.mark.timeout(1200)

TASKS = read_splits(EXAMPLE)["all"]
IDLE = "Do nothing."
NO_VENV = "++local_resources_server.resources_servers.local.broker_requirements=null"


def told_to_idle(row):
    return row | {
        "responses_create_params": row["responses_create_params"] | {"input": [{"role": "user", "content": IDLE}]}
    }


async def test_solutions_earn_1_and_doing_nothing_0_on_local_and_on_ray_workers(container_cache, stack, tmp_path):
    root = tmp_path / "root"
    names = "local", "on_ray"
    servers = [f"resources_servers/{name}" for name in names]

    def collect(rows):
        configs = [f"resources_servers/{name}/configs/{name}.yaml" for name in names]
        with (
            scripted_model(solver) as model,
            running_gym(root, configs, model, NO_VENV, prebuilt=servers, environment=stack.environment) as gym,
        ):
            return gym.collect(rows).rollouts

    with ray_cluster() as cluster:
        cluster.start(include_dashboard=False)
        broker = await stack.broker(f"--ray={cluster.address}", source=f"harbor:{EXAMPLE}", env=cluster.environment)
        for name, *flags in (["local"], ["on_ray", f"--broker={broker.address}"]):
            status, output = await stack.run(
                "gym-facade", "export", f"harbor:{EXAMPLE}", root, f"--name={name}", *flags
            )
            assert status == 0, output
        rows = [row for server in servers for row in read_rows(root / server / "data/all.jsonl")]
        rollouts = await asyncio.to_thread(collect, [*rows, *map(told_to_idle, rows)])
        await Client(broker.address).drain()
        await broker.ended()

    solved, idle = ({task.name: reward for task in TASKS} for reward in (1, 0))
    assert [rewards(each) for each in itertools.batched(rollouts, len(TASKS))] == [solved, solved, idle, idle]
