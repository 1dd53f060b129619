"""The facade as Gym launches it. Exported folders call `main`, so it and the block's keys hold in every release.

The address and settings come from Gym's config, and nothing else of Gym's is imported: its middleware would cost
several times what a call does.
"""

import contextlib
import difflib
import hashlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

import psutil

from broker.client import private_broker
from broker.client.options import DialOptions
from broker.console.options import ENV_PREFIX, is_loopback, validated
from broker.console.process import run_command
from broker.console.text import describe, printable
from broker.episodes import BrokerError
from gym_facade.options import FacadeOptions

PER_HOST_LIMIT = "global_aiohttp_connector_limit_per_host"
TOTAL_LIMIT = "global_aiohttp_connector_limit"

_CONFIG, _INSTANCE = "NEMO_GYM_CONFIG_DICT", "NEMO_GYM_CONFIG_PATH"
_GYM_PER_HOST = 1024
_KEYS = (*FacadeOptions.model_fields, "num_workers", "source", "source_dir", "serve")
_WATCH_INTERVAL = 0.5


def main() -> None:
    run_command(_launch)


def _launch() -> None:
    from gym_facade.serve import serve

    if _CONFIG not in os.environ or _INSTANCE not in os.environ:
        raise BrokerError("Gym launches this file. Run `gym env start --config FILE` with a file from configs/.")
    # The config holds the run's API keys, which environments would inherit through our own broker.
    gym = GymConfig(os.environ.pop(_CONFIG), os.environ[_INSTANCE])
    launchers = _launchers()
    options = gym.facade_options(f"{socket.gethostname()} {launchers[-1].pid} {launchers[-1].create_time()}")
    if gym.dry_run:
        return
    if not is_loopback(options.host):
        _warn(f"Gym chose {options.host}, so whoever can reach port {options.port} there can play episodes.")
    threading.Thread(target=_end_with, args=[launchers], daemon=True).start()
    with contextlib.ExitStack() as stack:
        if gym.runs_own_broker:
            with contextlib.chdir(gym.source_dir):
                arguments = serve_arguments(str(gym.block["source"]), gym.block.get("serve") or {}, options.bundle)
                options = options.model_copy(update={"broker": stack.enter_context(private_broker(*arguments))})
            print(f"its own broker is at {options.broker}", flush=True)
        serve(options)


def serve_arguments(source: str, settings: object, bundle: str = "") -> list[str]:
    """The arguments of `episode-broker serve` for a source and a table of options."""
    if not isinstance(settings, dict):
        raise BrokerError("`serve` in the server's block must be a table of options, such as {capacity: 8}.")
    flags = []
    for key, value in settings.items():
        flag = str(key).replace("_", "-")
        if value is not None:
            flags.append(f"--{flag}" if value is True else f"--no-{flag}" if value is False else f"--{flag}={value}")
    return [*flags, "--", f"{bundle}={source}" if bundle else source]


class GymConfig:
    """What we need of the config that Gym hands to each of its servers."""

    def __init__(self, text: str, instance: str) -> None:
        from omegaconf import OmegaConf  # comes with Gym, which leaves interpolations for its servers to resolve
        from omegaconf.errors import OmegaConfBaseException

        self._text, self._instance = text, instance
        try:
            config: Any = OmegaConf.create(text)
            (block,) = config[instance].resources_servers.values()
            resolved: Any = OmegaConf.to_container(block, resolve=True)
            self.dry_run = bool(config.get("dry_run"))
            limits = [int(config.get(PER_HOST_LIMIT, _GYM_PER_HOST)), int(config.get(TOTAL_LIMIT, 0))]
            tables = (table for _, table in config.items_ex(resolve=False) if OmegaConf.is_dict(table))
            agents = (table.get("responses_api_agents") or {} for table in tables)
            callers = max((int(agent.get("num_workers") or 1) for each in agents for agent in each.values()), default=1)
        except (OmegaConfBaseException, ValueError, TypeError) as error:
            raise BrokerError(f"Gym's config for {instance} is wrong: {describe(error).splitlines()[0]}") from None
        self.block = {str(key).replace("-", "_"): value for key, value in resolved.items() if value is not None}
        # Gym divides its limit among an agent's processes, and one of them may own every request that is held.
        limit = min(filter(None, limits), default=0)
        self._max_held = limit and max(1, limit // callers // 2)

    @property
    def runs_own_broker(self) -> bool:
        return "source" in self.block and "broker" not in self.block

    @property
    def source_dir(self) -> str:
        """Where a `python:` source's module is."""
        if not os.path.isdir(folder := str(self.block.get("source_dir", "."))):
            raise BrokerError(f"{self._instance}: source_dir is {folder}, which is not a folder. Export again here.")
        return folder

    def facade_options(self, run: str, environment: Mapping[str, str] = os.environ) -> FacadeOptions:
        """The block beats `EPISODE_BROKER_*` variables. `run` tells this Gym run from any other."""
        for key in self.block.keys() - _KEYS:  # Gym has keys of its own, so an unknown one is no error
            if near := difflib.get_close_matches(key, _KEYS, n=1, cutoff=0.8):
                _warn(f'{self._instance}: "{key}" is not a setting. Did you mean "{near[0]}"?')
        names = FacadeOptions.model_fields.keys() - (DialOptions.model_fields if self.runs_own_broker else ())
        job = f"gym-{hashlib.sha256((run + self._text).encode()).hexdigest()[:8]}"
        values: dict[str, Any] = {"job": job, "max_held": self._max_held, "insecure": True}  # Gym chooses the host
        values |= {name: value for name in names if (value := environment.get(ENV_PREFIX + name.upper()))}
        values |= {"workers": self.block["num_workers"]} if "num_workers" in self.block else {}
        values |= {name: self.block[name] for name in names & self.block.keys()}
        return validated(FacadeOptions, values, lambda key: f"{self._instance}: {key.replace('-', '_')}", {})


def _launchers() -> list[psutil.Process]:
    """Gym's process, after the shells through which it started ours."""
    chain = []
    for process in psutil.Process().parents():
        chain.append(process)
        if process.name() != "bash":
            break
    return chain or [psutil.Process()]


def _end_with(launchers: list[psutil.Process]) -> None:
    """Gym signals only the outermost shell, and nobody at all if it is killed itself."""
    with contextlib.suppress(psutil.NoSuchProcess):
        while all(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in launchers):
            time.sleep(_WATCH_INTERVAL)
    os.kill(os.getpid(), signal.SIGTERM)


def _warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)
