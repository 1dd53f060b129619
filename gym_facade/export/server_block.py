"""An exported server's settings, from the config that Gym hands to each of its servers.

Exported folders hold the block's keys, so each keeps its meaning in every release.
"""

import difflib
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from broker.client.options import DialOptions
from broker.console.options import ENV_PREFIX, validated
from broker.console.text import describe
from broker.episodes import BrokerError
from gym_facade.export.own_broker import flags_for, serve_arguments
from gym_facade.options import FacadeOptions

PER_HOST_LIMIT = "global_aiohttp_connector_limit_per_host"
TOTAL_LIMIT = "global_aiohttp_connector_limit"

_GYM_PER_HOST = 1024
_OF_OWN_BROKER = ("source", "broker_config", "source_dir", "serve", "broker_requirements", "broker_of")
_KEYS = (*FacadeOptions.model_fields, "num_workers", *_OF_OWN_BROKER)


class ServerBlock:
    def __init__(self, gym_config: str, instance: str) -> None:
        from omegaconf import OmegaConf  # comes with Gym, which leaves interpolations for its servers to resolve
        from omegaconf.errors import OmegaConfBaseException

        self.instance = instance
        self._gym_config = gym_config
        try:
            config: Any = OmegaConf.create(gym_config)
            (block,) = config[instance].resources_servers.values()
            resolved: Any = OmegaConf.to_container(block, resolve=True)
            self.dry_run = bool(config.get("dry_run"))
            self.reuses_venvs = bool(config.get("skip_venv_if_present"))
            self._model_urls = str(config.get("policy_base_url"))
            self._max_held = _max_held(config)
            self.broker_of = None if block.get("broker") else _address_of(config, block.get("broker_of"))
            """The host and port of the server whose broker it shares."""
        except (OmegaConfBaseException, ValueError, TypeError) as error:
            raise BrokerError(f"Gym's config for {instance} is wrong: {describe(error).splitlines()[0]}") from None
        self.values = {str(key).replace("-", "_"): value for key, value in resolved.items() if value is not None}

    @property
    def runs_own_broker(self) -> bool:
        return bool({"source", "broker_config"} & self.values.keys()) and "broker" not in self.values

    def serve_arguments(self, bundle: str) -> list[str]:
        """Of its own broker."""
        settings = self.values.get("serve") or {}
        if "broker_config" in self.values:
            return [f"--config={os.path.abspath(str(self.values['broker_config']))}", *flags_for(settings)]
        return serve_arguments(str(self.values["source"]), settings, bundle)

    @property
    def source_dir(self) -> str:
        """Where a `python:` source's module is."""
        folder = str(self.values.get("source_dir", "."))
        if not os.path.isdir(folder):
            raise BrokerError(f"{self.instance}: source_dir is {folder}, which is not a folder. Export again here.")
        return folder

    @property
    def broker_requirements(self) -> Path | None:
        """Without any, the server's own broker runs in the server's environment."""
        name = self.values.get("broker_requirements")
        return Path(str(name)).absolute() if name and self.runs_own_broker else None

    def misspellings(self) -> Iterator[str]:
        """Gym has keys of its own, so an unknown one is no error."""
        for key in self.values.keys() - _KEYS:
            for near in difflib.get_close_matches(key, _KEYS, n=1, cutoff=0.8):
                yield f'{self.instance}: "{key}" is not a setting. Did you mean "{near}"?'

    def facade_options(self, gym_process: str, environment: Mapping[str, str] = os.environ) -> FacadeOptions:
        """The block beats `EPISODE_BROKER_*` variables. `gym_process` tells this Gym from any other."""
        is_private = self.runs_own_broker or self.broker_of
        names = FacadeOptions.model_fields.keys() - (DialOptions.model_fields if is_private else ())
        values: dict[str, Any] = {"job": self._default_job(gym_process, environment), "max_held": self._max_held}
        variables = {name: environment.get(ENV_PREFIX + name.upper()) for name in names}
        values |= {name: value for name, value in variables.items() if value}
        if "num_workers" in self.values:
            values["workers"] = self.values["num_workers"]
        values |= {name: self.values[name] for name in names & self.values.keys()}
        return validated(FacadeOptions, values, lambda key: f"{self.instance}: {key.replace('-', '_')}", {})

    def _default_job(self, gym_process: str, environment: Mapping[str, str]) -> str:
        """One name for a training run, however many Gyms it has.

        NeMo RL starts a Gym for each replica of a shard, all in one Ray job. Every cluster numbers its jobs from 1, so
        the addresses of the run's model tell clusters apart.
        """
        ray_job = environment.get("RAY_JOB_ID")
        run = f"{ray_job} {self._model_urls}" if ray_job else f"{gym_process} {self._gym_config}"
        return f"gym-{hashlib.sha256(run.encode()).hexdigest()[:8]}"


def _address_of(config: Any, instance: str | None) -> tuple[str, int] | None:
    if not instance:
        return None
    (block,) = config[instance].resources_servers.values()
    return str(block.host), int(block.port)


def _max_held(config: Any) -> int:
    """Half of what Gym allows one agent process, which may own every request that is held. 0 if it has no limit."""
    limits = [int(config.get(PER_HOST_LIMIT, _GYM_PER_HOST)), int(config.get(TOTAL_LIMIT, 0))]
    limit = min(filter(None, limits), default=0)
    if not limit:
        return 0
    return max(1, limit // _most_agent_processes(config) // 2)


def _most_agent_processes(config: Any) -> int:
    most = 1
    for _, table in config.items_ex(resolve=False):
        agents = table.get("responses_api_agents") if isinstance(table, Mapping) else None
        for agent in (agents or {}).values():
            most = max(most, int(agent.get("num_workers") or 1))
    return most
