"""The files that make a resources server: its entry point, its project and a config for each of Gym's flows."""

import json
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from broker.episodes import BrokerError
from gym_facade.export.data import data_file
from gym_facade.export.origin import PACKAGE
from gym_facade.launched import PER_HOST_LIMIT, TOTAL_LIMIT

_APP = '''\
"""Gym runs this file. Its settings are in the server's block under configs/."""

from gym_facade.launched import main

if __name__ == "__main__":
    main()
'''

_PROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "{name}-server"
version = "0"
dependencies = [
    "nemo-gym",
    {requirement},
]

[tool.hatch.metadata]
allow-direct-references = true

[tool.hatch.build.targets.wheel]
bypass-selection = true

# With this table here, uv does not read the one in a Gym checkout above, which leaves out packages that we need.
[tool.uv]
exclude-dependencies = []
"""

_GYM_FROM_CHECKOUT = """
[tool.uv.sources]
nemo-gym = { path = "../..", editable = true }
"""

_CONFIG_HEAD = f"""\
# Rollouts that wait for a slot must not take the connections of those that have one, so Gym's limits are lifted.
{PER_HOST_LIMIT}: 0
{TOTAL_LIMIT}: 0

# The first block takes any option of `gym-facade serve`, such as `job` or `broker`.
# With no `broker` it runs one for `source`, and `serve` holds any option of `episode-broker serve`.
"""


@dataclass(frozen=True)
class Names:
    """What Gym knows each part by. Each flow has its own agent, since Gym routes by agent."""

    name: str
    typed: bool = False

    @property
    def folder(self) -> str:
        return f"resources_servers/{self.name}"

    @property
    def config(self) -> str:
        return f"configs/{self._flow}.yaml"

    @property
    def resources(self) -> str:
        return f"{self.name}_resources_server"

    @property
    def agent(self) -> str:
        return f"{self._flow}_simple_agent"

    @property
    def environment(self) -> str:
        return f"{self._flow}_environment_server"

    @property
    def _flow(self) -> str:
        return f"{self.name}_typed" if self.typed else self.name


def project_files(name: str, root: Path, url: str, extra: str) -> dict[str, str]:
    requirement = json.dumps(f"{PACKAGE}{f'[{extra}]' if extra else ''} @ {url}")
    sources = _GYM_FROM_CHECKOUT if _is_gym_checkout(root) else ""
    return {"app.py": _APP, "pyproject.toml": _PROJECT.format(name=name, requirement=requirement) + sources}


def config(names: Names, settings: dict[str, Any], roles: dict[str, str]) -> str:
    resources = {"type": "resources_servers", "name": names.resources}
    model = {"type": "responses_api_models", "name": "policy_model"}
    agent: dict[str, Any] = {"resources_server": resources, "model_server": model}
    environment: dict[str, Any] = {"agent_server": {"type": "responses_api_agents", "name": names.agent}}
    if names.typed:
        environment |= {"resources_server": resources, "resources_tool_transports": ["direct_http"]}
        # Gym has no defaults for these. They are the values in its own config.
        environment |= {"default_episode_timeout_seconds": 21600, "cleanup_timeout_seconds": 180}
    elif roles:
        agent["datasets"] = [
            {"name": role, "type": role, "jsonl_fpath": f"{names.folder}/{data_file(split)}", "license": "TBD"}
            for role, split in roles.items()
        ]
    relay = "single_agent_turn" if names.typed else "legacy_agent"
    blocks = (
        (names.resources, "resources_servers", names.name, {"domain": "agent"} | _literal(settings)),
        (names.agent, "responses_api_agents", "simple_agent", agent),
        (names.environment, "environment_servers", relay, environment),
    )
    return _CONFIG_HEAD + "\n".join(
        yaml.dump(
            {key: {kind: {folder: {"entrypoint": "app.py"} | block}}}, Dumper=_Dumper, sort_keys=False, width=4096
        )
        for key, kind, folder, block in blocks
    )


class _Text(str):
    """Always quoted, because OmegaConf takes more plain words for numbers than YAML does."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(_Text, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text), '"'))


def _literal(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _literal(inner) for key, inner in value.items()}
    if isinstance(value, str) and ("${" in value or value == "???"):
        raise BrokerError(f'Gym would not read "{value}" in its config as text. Rename it without "${{" or "???".')
    return _Text(value) if isinstance(value, str) else value


def _is_gym_checkout(root: Path) -> bool:
    try:
        project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8")).get("project")
    except (OSError, ValueError):
        return False
    return isinstance(project, dict) and project.get("name") in ("nemo-gym", "nemo_gym")
