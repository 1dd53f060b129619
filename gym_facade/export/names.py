"""What Gym knows each part of an export by, and where its files lie."""

from dataclasses import dataclass
from urllib.parse import quote

from broker.episodes import BrokerError

BROKER_REQUIREMENTS = "broker-requirements.txt"
NEMO_RL_CONFIG = "nemo_rl.yaml"

_MAX_STEM = 200


@dataclass(frozen=True)
class Names:
    """Each of Gym's two flows has its own agent, since Gym routes by agent."""

    server: str
    typed: bool = False

    @property
    def folder(self) -> str:
        """From the root. The paths of files are from this folder."""
        return f"resources_servers/{self.server}"

    @property
    def config(self) -> str:
        return f"configs/{self._flow}.yaml"

    @property
    def resources(self) -> str:
        return f"{self.server}_resources_server"

    @property
    def agent(self) -> str:
        return f"{self._flow}_simple_agent"

    @property
    def environment(self) -> str:
        return f"{self._flow}_environment_server"

    def rows(self, split: str) -> str:
        """Percent-encoded, so that no split's name is a path, or means anything to a shell or a config."""
        stem = quote(split, safe="")
        if len(stem) > _MAX_STEM:
            raise BrokerError(f'the split "{split[:40]}..." has too long a name for a file. Shorten it.')
        return f"data/typed/{stem}.jsonl" if self.typed else f"data/{stem}.jsonl"

    @property
    def _flow(self) -> str:
        return f"{self.server}_typed" if self.typed else self.server
