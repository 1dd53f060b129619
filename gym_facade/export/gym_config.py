"""Gym's config for one of its flows: the resources server, an agent and, from Gym 0.7, an environment server."""

from typing import Any

from gym_facade.export.gym_version import Gym
from gym_facade.export.names import Names
from gym_facade.export.yaml_text import dump, literal
from gym_facade.server_block import PER_HOST_LIMIT, TOTAL_LIMIT

_LEGACY_RELAY = "legacy_agent"
_TYPED_RELAY = "single_agent_turn"

_HEAD = f"""\
# Rollouts that wait for a slot must not take the connections of those that have one, so Gym's limits are lifted.
{PER_HOST_LIMIT}: 0
{TOTAL_LIMIT}: 0

# The first block takes any option of `gym-facade serve`, such as `job` or `broker`.
# With no `broker` it runs one for `source`, and `serve` holds any option of `episode-broker serve`.
"""


def flows(server: str, gym: Gym) -> list[Names]:
    """The legacy flow, and then the typed one if this Gym has it."""
    if gym.has_environment_server(_TYPED_RELAY):
        return [Names(server), Names(server, typed=True)]
    return [Names(server)]


def gym_config(names: Names, gym: Gym, settings: dict[str, Any], roles: dict[str, str], max_steps: int) -> str:
    blocks = [
        _block(names.resources, "resources_servers", names.server, {"domain": "agent"} | literal(settings)),
        _block(names.agent, "responses_api_agents", "simple_agent", _agent(names, roles, max_steps)),
    ]
    relay = _TYPED_RELAY if names.typed else _LEGACY_RELAY
    if gym.has_environment_server(relay):
        blocks.append(_block(names.environment, "environment_servers", relay, _environment(names)))
    return _HEAD + "\n".join(blocks)


def _block(instance: str, kind: str, folder: str, values: dict[str, Any]) -> str:
    return dump({instance: {kind: {folder: {"entrypoint": "app.py"} | values}}})


def _agent(names: Names, roles: dict[str, str], max_steps: int) -> dict[str, Any]:
    agent: dict[str, Any] = {
        "resources_server": {"type": "resources_servers", "name": names.resources},
        "model_server": {"type": "responses_api_models", "name": "policy_model"},
        "max_steps": max_steps,
    }
    if roles and not names.typed:
        agent["datasets"] = [
            {"name": role, "type": role, "jsonl_fpath": f"{names.folder}/{names.rows(split)}", "license": "TBD"}
            for role, split in roles.items()
        ]
    return agent


def _environment(names: Names) -> dict[str, Any]:
    environment: dict[str, Any] = {"agent_server": {"type": "responses_api_agents", "name": names.agent}}
    if names.typed:
        environment |= {
            "resources_server": {"type": "resources_servers", "name": names.resources},
            "resources_tool_transports": ["direct_http"],
            # Gym has no defaults for these. They are the values in its own config.
            "default_episode_timeout_seconds": 21600,
            "cleanup_timeout_seconds": 180,
        }
    return environment
