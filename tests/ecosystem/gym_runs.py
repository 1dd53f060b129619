"""What the tests of real Gyms read from a run."""

import json
import subprocess

from tests.stack import BIN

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
