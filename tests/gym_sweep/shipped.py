"""What Gym's wheel holds for a server: its config, the agents that its configs give it, and its examples."""

import importlib.util
import json
import re
from pathlib import Path

from omegaconf import OmegaConf
from omegaconf.errors import InterpolationKeyError

from tests.gym_sweep import stand_ins

SERVERS = Path(importlib.util.find_spec("nemo_gym").origin).parent.parent / "resources_servers"
_PLAIN_ENVIRONMENT_SERVERS = {"legacy_agent", "single_agent_turn"}


def names():
    return sorted(app.parent.name for app in SERVERS.glob("*/app.py"))


class Shipped:
    def __init__(self, name):
        self.name = name
        self.folder = SERVERS / name
        paths = sorted((self.folder / "configs").glob("*.yaml"), key=lambda path: (path.stem != name, path.stem))
        self._configs = [_load(path) for path in paths]
        self._config, self.instance = next(
            (config, instance)
            for config in self._configs
            for instance, kind, block in _blocks(config, "resources_servers")
            if kind == name and "entrypoint" in block
        )
        self.settings = self._config[self.instance]["resources_servers"][name]
        self.entrypoint = self.folder / self.settings["entrypoint"]

    @property
    def agents(self):
        """The kinds of agent that drive it. An environment server with a protocol of its own stands in their place."""
        fronts = {kind for _, kind, _ in _blocks(self._config, "environment_servers")}
        if special := fronts - _PLAIN_ENVIRONMENT_SERVERS:
            return sorted(special)
        elsewhere = [f"benchmarks/{self.name}/config.yaml", f"responses_api_agents/{self.name}_agent/configs/*.yaml"]
        paths = [path for pattern in elsewhere for path in SERVERS.parent.glob(pattern)]
        return _agents_in(self._configs) or _agents_in(map(_load, paths))

    @property
    def models(self):
        """The names of the model servers that it calls."""
        return sorted(set(_models_in(self.settings)))

    @property
    def uses_ray(self):
        return "ray_enabled = False" not in self.entrypoint.read_text()

    def examples(self, file):
        path = self.folder / "data" / file
        lines = path.read_text().split("\n") if path.exists() else []
        return [json.loads(line) for line in lines if line.startswith("{")]  # some recordings are only placeholders

    def global_config(self, port, model_port, ray_address):
        """What `gym env start` would hand the server, with every model at `model_port`."""
        model_url = f"http://127.0.0.1:{model_port}"
        model = {"entrypoint": "app.py", "host": "127.0.0.1", "port": model_port}
        config = self._config | {
            "policy_base_url": f"{model_url}/v1",
            "head_server": {"host": "127.0.0.1", "port": model_port},
            "ray_head_node_address": ray_address,
            "dry_run": False,
        }
        settings = _resolved(config, self.instance)["resources_servers"][self.name]
        settings |= {"host": "127.0.0.1", "port": port} | stand_ins.settings(self, model_url)
        config[self.instance] = {"resources_servers": {self.name: settings}}
        return config | {name: {"responses_api_models": {"scripted": model}} for name in _models_in(settings)}


def _load(path):
    """A config, on top of those that it includes."""
    config = OmegaConf.load(path)
    included = [_load(SERVERS.parent / each) for each in config.get("config_paths", [])]
    return OmegaConf.to_container(OmegaConf.merge(*included, config))


def _blocks(config, group):
    for instance, groups in config.items():
        if isinstance(groups, dict):
            for kind, block in (groups.get(group) or {}).items():
                yield instance, kind, block or {}


def _agents_in(configs):
    """Leaves out a check of a dataset's golden patches, whose score owes nothing to its agent or the model."""
    blocks = [each for config in configs for each in _blocks(config, "responses_api_agents")]
    return sorted({kind for _, kind, block in blocks if "golden_patch" not in str(block.get("resources_server"))})


def _resolved(config, instance):
    """Each value that is left to the user, such as a key, gets a placeholder."""
    config = OmegaConf.create(config)
    while True:
        try:
            return OmegaConf.to_container(config[instance], resolve=True)
        except InterpolationKeyError as error:
            OmegaConf.update(config, re.search(r"key '(.*?)'", str(error))[1], "placeholder")


def _models_in(value):
    if isinstance(value, dict):
        if value.get("type") == "responses_api_models":
            yield value["name"]
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from _models_in(each)
