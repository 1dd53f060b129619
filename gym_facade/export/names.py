"""What Gym knows each part of an export by, and where its files lie."""

from typing import Self
from urllib.parse import quote

from broker.episodes import BrokerError
from broker.rows.row import AGENTS_ENDING

BROKER_CONFIG = "broker.toml"
BROKER_REQUIREMENTS = "broker-requirements.txt"
NEMO_RL_CONFIG = "nemo_rl.yaml"

_MAX_STEM = 200


class Names:
    """Each of Gym's two flows has its own agent, since Gym routes by agent."""

    def __init__(self, server: str, typed: bool = False, part: str = "") -> None:
        """The bundles of a config are parts. Each has a server and an agent, which run in the folders of the whole."""
        flow = "_typed" if typed else ""
        self.server = server
        self.typed = typed
        self._part = part
        self.bundle = f"{server}_{part}" if part else server
        self.resources = f"{self.bundle}_resources_server"
        self.agent = f"{self.bundle}{flow}{AGENTS_ENDING}"
        self.environment = f"{self.bundle}{flow}_environment_server"

        self.folder = f"resources_servers/{server}"
        """From the root. The paths of files are from this folder."""
        self.config = f"configs/{server}{flow}.yaml"
        self.retry = f"{server}_retry"
        """The name of the folders of our agent and our environment server, which no folder of Gym's own has."""
        self.agent_folder = f"responses_api_agents/{self.retry}"
        self.environment_folder = f"environment_servers/{self.retry}"
        """Only the typed flow runs it."""

    def in_flow(self, flow: Self) -> Self:
        return type(self)(self.server, flow.typed, self._part)

    def rows(self, split: str) -> str:
        """Percent-encoded, so that no split's name is a path, or means anything to a shell or a config."""
        stem = quote(split, safe="")
        if len(stem) > _MAX_STEM:
            raise BrokerError(f'the split "{split[:40]}..." has too long a name for a file. Shorten it.')
        folder = "data/typed" if self.typed else "data"
        return f"{folder}/bundles/{self._part}/{stem}.jsonl" if self._part else f"{folder}/{stem}.jsonl"
