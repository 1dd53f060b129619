"""What the tests of real Gyms do to a run, and read from it."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import threading

from broker.client import Client
from examples.policy import next_action
from tests.stack import BIN, until

EVAL_TASKS = [f"day-{day}" for day in range(24, 32)]


def rewards(rollouts):
    """By task. None of them may be masked."""
    assert not [rollout["failure_reason"] for rollout in rollouts if rollout["mask_sample"]]
    assert not any(rollout["instance_config"]["mask_sample"] for rollout in rollouts)
    return {rollout["task_id"]: rollout["reward"] for rollout in rollouts}


def frozen(venv):
    """The packages in an environment, by name."""
    listed = subprocess.check_output([BIN / "uv", "pip", "list", "--quiet", "--format=json", "--python", venv])
    return {package["name"]: package for package in json.loads(listed)}


def uv_cache():
    """The override that has Gym use uv's usual cache, and not an empty one of its own."""
    return f"+uv_cache_dir={subprocess.check_output([BIN / 'uv', 'cache', 'dir'], text=True).strip()}"


class Gate:
    """The scripted policy, which can be made to stop and think in the middle of its second turn."""

    def __init__(self):
        self.waiting = []
        self.open = threading.Event()
        self.open.set()

    def __call__(self, prompt, history):
        if history and history[-1][0] == "end_turn" and not self.open.is_set():
            self.waiting.append(prompt)
            self.open.wait()
        return next_action(prompt, history)

    @contextlib.asynccontextmanager
    async def holding(self, gym, rows, *routing):
        """Yields the task that collects the rows, once each of them has stopped here."""
        self.waiting.clear()
        self.open.clear()
        try:
            collecting = asyncio.create_task(asyncio.to_thread(gym.collect, rows, *routing))
            await until(lambda: len(self.waiting) == len(rows) or collecting.done(), "the second turn", patience=300)
            assert not collecting.done(), collecting.result()
            yield collecting
        finally:
            self.open.set()


async def kill_own_workers(gym, server):
    """Every worker of the broker that this server runs for itself."""
    (address,) = re.findall(rf"{server}_resources_server: its own broker is at (\S+)", gym.session.output)
    for worker in (await Client(address).status())["workers"]:
        os.kill(worker["pid"], signal.SIGKILL)


def tries(rollouts):
    return [rollout.get("broker_tries") for rollout in rollouts]
