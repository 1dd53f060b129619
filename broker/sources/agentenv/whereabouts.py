"""Whether AgentEnv would run a bundle's episodes where their worker cannot see what they use."""

import contextlib
from collections.abc import Iterable

from agent_env.env.env import Env
from agent_env.task import Task as AgentEnvTask
from agent_env.task_step.task_steps.deploy_env import DeployEnvTaskStep


def run_elsewhere(tasks: Iterable[AgentEnvTask], sandbox: str | None) -> bool:
    """Its own kinds of environment run in Docker or a remote sandbox. A bundle's own class starts what it likes."""
    if sandbox not in (None, "local"):
        return True
    steps = (step for task in tasks for step in task.steps if isinstance(step, DeployEnvTaskStep))
    return any(_is_agentenvs(*env) for env in {(step.env_id, step.env_version) for step in steps})


def _is_agentenvs(env_id: str, version: int | None) -> bool:
    with contextlib.suppress(Exception):  # its deploy will say what is wrong
        return type(Env.get(env_id, version)).__module__.startswith("agent_env.")
    return True
