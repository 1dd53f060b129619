"""Gym's config for one of its flows: the resources server, an agent and, from Gym 0.7, an environment server."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gym_facade.export.gym_version import Gym
from gym_facade.export.names import Names
from gym_facade.export.server_block import PER_HOST_LIMIT, TOTAL_LIMIT
from gym_facade.export.yaml_text import dump, literal

_LEGACY_RELAY = "legacy_agent"
_TYPED_RELAY = "single_agent_turn"

_HEAD = f"""\
# Rollouts that wait for a slot must not take the connections of those that have one, so Gym's limits are lifted.
{PER_HOST_LIMIT}: 0
{TOTAL_LIMIT}: 0

# A resources server's block takes any option of `gym-facade serve`, such as `job` or `broker`.
# With no `broker` it runs one for `source` or `broker_config`, and `serve` holds options of `episode-broker serve`.
"""


def flows(server: str, gym: Gym) -> list[Names]:
    """The legacy flow, and then the typed one if this Gym has it."""
    if gym.has_environment_server(_TYPED_RELAY):
        return [Names(server), Names(server, typed=True)]
    return [Names(server)]


class Server(NamedTuple):
    """One bundle's, with its agent."""

    names: Names
    settings: dict[str, Any]
    roles: dict[str, str]
    max_steps: int


def gym_config(servers: Sequence[Server], gym: Gym, max_tries: int) -> str:
    return _HEAD + "\n".join(block for server in servers for block in _blocks(server, gym, max_tries))


def _blocks(server: Server, gym: Gym, max_tries: int) -> list[str]:
    names, settings, roles, max_steps = server
    blocks = [
        _block(names.resources, "resources_servers", names.server, {"domain": "agent"} | literal(settings)),
        _block(names.agent, "responses_api_agents", names.retry, _agent(names, roles, max_steps, max_tries)),
    ]
    if names.typed:
        blocks.append(_block(names.environment, "environment_servers", names.retry, _environment(names, max_tries)))
    elif gym.has_environment_server(_LEGACY_RELAY):
        blocks.append(_block(names.environment, "environment_servers", _LEGACY_RELAY, _relay(names)))
    return blocks


def _block(instance: str, kind: str, folder: str, values: dict[str, Any]) -> str:
    return dump({instance: {kind: {folder: {"entrypoint": "app.py"} | values}}})


def _agent(names: Names, roles: dict[str, str], max_steps: int, max_tries: int) -> dict[str, Any]:
    agent: dict[str, Any] = {
        "resources_server": {"type": "resources_servers", "name": names.resources},
        "model_server": {"type": "responses_api_models", "name": "policy_model"},
        "max_steps": max_steps,
    }
    if names.typed:
        return agent
    agent["max_tries"] = max_tries
    if roles:
        agent["datasets"] = [
            {"name": role, "type": role, "jsonl_fpath": f"{names.folder}/{names.rows(split)}", "license": "TBD"}
            for role, split in roles.items()
        ]
    return agent


def _relay(names: Names) -> dict[str, Any]:
    return {"agent_server": {"type": "responses_api_agents", "name": names.agent}}


def _environment(names: Names, max_tries: int) -> dict[str, Any]:
    return _relay(names) | {
        "resources_server": {"type": "resources_servers", "name": names.resources},
        "resources_tool_transports": ["direct_http"],
        "max_tries": max_tries,
        # Gym has no defaults for these. They are the values in its own config.
        "default_episode_timeout_seconds": 21600,
        "cleanup_timeout_seconds": 180,
    }
