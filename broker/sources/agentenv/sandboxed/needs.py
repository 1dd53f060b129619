"""Refuses, before anything is built, a task that needs more than MCP servers: the gateway, or another sandbox.

Of AgentEnv's steps, only those that are known to need neither are allowed.
"""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from agent_env.artifact import Artifact, EnvironmentArtifact, EnvironmentUniverseArtifact, FileArtifact
from agent_env.env.env import Env
from agent_env.env.envs.mcp_server import MCPServerEnv
from agent_env.task import Task as AgentEnvTask
from agent_env.task.episode.rules import works_in_sandbox

from broker.episodes import BrokerError
from broker.sources.agentenv.sandboxed.service import GATEWAY, PROVIDER_TYPES, USE_DOCKER

_NEED_NOTHING = (
    *("apply_server_config", "prompt_agent", "reset_env", "teardown_sandboxes"),
    *("agent_prompt_response_verifier", "aggregate_verifiers", "verify_env_card", "verify_env_core_protocol"),
    *("env_outcome_verifier", "modify_env_tool_access"),  # where no gateway would be in front
)
_NEED_THE_GATEWAY = {
    "sync_env_clock": "the gateway's clock",
    "register_env_triggers": "the gateway's triggers",
    "snapshot_env": "the gateway's database",
}
# The server itself would answer 404, which a careless verifier scores as 0.
_GATEWAY_ROUTE = re.compile(r"""["'}](/(?:svc|clock|triggers)/|/(?:trajectory|changes|state|step)(?=["'?]))""")
_UNSET_DISK = 10
"""What AgentEnv fills in for a task that names no size."""


def envs_of(tasks: Mapping[str, AgentEnvTask], sandbox: str) -> list[tuple[MCPServerEnv, dict[str, int]]]:
    """Each env that the tasks deploy, once, with the first one's limits. Refuses a step that we cannot serve."""
    needs = _Needs()
    for name, task in tasks.items():
        for step in task.steps:
            need = needs.of(step, task.steps)
            if need:
                raise BrokerError(
                    f'step "{step.id}" of task "{name}" needs {need}, which --sandbox {sandbox} does not have. '
                    f"{USE_DOCKER}, or take that task out."
                )
    return list(needs.envs.values())


def limits_in(deploy: Mapping[str, Any]) -> dict[str, int]:
    """Those that a deploy's fields set, by their names in `Limits`."""
    limits = {}
    if deploy.get("memory_mb"):
        limits["sandbox_memory"] = math.ceil(deploy["memory_mb"])
    if deploy.get("disk_size_gb") not in (None, 0, _UNSET_DISK):
        limits["sandbox_disk"] = math.ceil(deploy["disk_size_gb"] * 1024)
    return limits


class _Needs:
    """A step is `Any` here, since its `type` says which fields it has."""

    def __init__(self) -> None:
        self.envs: dict[tuple[str, int | None], tuple[MCPServerEnv, dict[str, int]]] = {}
        # Thousands of tasks may name the same few.
        self._env = functools.cache(Env.get)
        self._artifact = functools.cache(Artifact.get)
        self._gateway_route = functools.cache(_gateway_route_in)

    def of(self, step: Any, steps: Sequence[Any]) -> str:
        """What the step needs that our sandboxes lack, or nothing."""
        match step.type:
            case "deploy_env":
                return self._of_deploy(step)
            case "deploy_agent":
                played = any(each.type == "prompt_agent" and each.agent_name == step.agent_name for each in steps)
                in_process = played and not works_in_sandbox(list(steps), step.agent_name)
                return "" if in_process else f'a sandbox for the agent "{step.agent_name}"'
            case "rubrics_verifier":
                return "a sandbox for its judge" if step.use_agent_judge else ""
            case "load_artifact":
                return "" if self._loads_data(step) else "a sandbox to put files into"
            case "env_outcome_verifier" if self._has_gateway(steps):
                route = self._gateway_route(step.file_artifact_id, step.file_artifact_version)
                return route and f"the gateway's route {route}"
            case "modify_env_tool_access" if self._has_gateway(steps):
                return "the gateway's control of tool access"
            case known if known in _NEED_NOTHING:
                return ""
            case known if known in _NEED_THE_GATEWAY:
                return _NEED_THE_GATEWAY[known]
        # A plugin's step meets the same server as under Docker, unless the gateway would be in front.
        is_a_plugins = not type(step).__module__.startswith("agent_env.")
        return "" if is_a_plugins and not self._has_gateway(steps) else f"support for {step.type} steps"

    def _of_deploy(self, step: Any) -> str:
        env = self._env(step.env_id, step.env_version)
        if not isinstance(env, MCPServerEnv) or env.type != MCPServerEnv.type:
            return f'an environment of type "{env.type}"'
        if env.env_provider_type not in PROVIDER_TYPES:
            return f'the environment provider "{env.env_provider_type}"'
        if step.env_state_type or step.env_state_instance_id:
            return "the gateway's database"
        self.envs.setdefault((env.id, env.version), (env, limits_in(vars(step))))
        return ""

    def _has_gateway(self, steps: Sequence[Any]) -> bool:
        envs = [self._env(step.env_id, step.env_version) for step in steps if step.type == "deploy_env"]
        return any(getattr(env, "env_provider_type", None) == GATEWAY for env in envs)

    def _loads_data(self, step: Any) -> bool:
        artifacts = [self._artifact(each["id"], each.get("version")) for each in step.artifacts]
        all_data = all(isinstance(each, EnvironmentArtifact | EnvironmentUniverseArtifact) for each in artifacts)
        return bool(step.env_id and artifacts and all_data and not step.urls)


def _gateway_route_in(verifier: str, version: int | None) -> str:
    found = _GATEWAY_ROUTE.search(FileArtifact.get(verifier, version).load().decode(errors="replace"))
    return found[1] if found else ""
