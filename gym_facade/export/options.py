"""What `gym-facade export` can be told."""

import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from broker.client.options import DialOptions
from broker.console.options import Address, Name, Positive, option
from gym_facade.export.gym_version import DEFAULT_SERIES, SERIES, check_version
from gym_facade.export.max_steps import DEFAULT_MAX_STEPS

DEFAULT_INSTRUCTIONS = "Use your tools to act in this environment, and do as well as you can."

_MAX_NAME = 64
# It becomes a folder, a Python project and a key that Hydra must be able to override.
_SERVER_NAME = re.compile(rf"[A-Za-z][A-Za-z0-9_-]{{0,{_MAX_NAME - 1}}}")


def _check_name(name: str) -> str:
    if not _SERVER_NAME.fullmatch(name):
        raise ValueError(f"it must start with a letter, and hold at most {_MAX_NAME} letters, digits, _ and -")
    return name


def _check_reset(text: str) -> str:
    try:
        arguments = json.loads(text)
        json.dumps(arguments, allow_nan=False)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict) or "seed" in arguments:
        raise ValueError('it must be a JSON object without a seed, such as {"level": 2}')
    return text


def server_name(bundle: str) -> str:
    """The nearest name to a bundle's that a server can have."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", bundle)
    return (name if name[:1].isalpha() else f"env_{name}")[:_MAX_NAME]


class ExportOptions(DialOptions):
    broker: Address = option("", "HOST:PORT", "the broker that the server dials (default: it runs one of its own)")
    name: Annotated[str, AfterValidator(_check_name)] = option("", "NAME", "the server's name (default: the bundle's)")
    gym: Annotated[str, BeforeValidator(str), AfterValidator(check_version)] = option(
        "",
        "VERSION",
        f"the Gym that runs it: {', '.join(SERIES)} (default: ROOT's if a checkout, else {DEFAULT_SERIES})",
    )
    tasks: Positive | None = option(None, "N", "for an OpenEnv server that lists no prompts: write rows for N seeds")
    instructions: str = option("", "TEXT", "with --tasks: what each prompt says before the first observation")
    reset: Annotated[str, AfterValidator(_check_reset)] = option(
        "", "JSON", "with --tasks: further arguments of each reset, as an object"
    )
    observe: bool = option(False, "", "with --tasks: offer the first observation as a tool, and not in the prompt")
    max_steps: Positive | None = option(
        None,
        "N",
        f"most calls of the model in a rollout (default: from the tasks' max_turns, else {DEFAULT_MAX_STEPS})",
    )
    replicas: Positive | None = option(None, "N", "with --broker, have NeMo RL run Gym on this many nodes, as a shard")
    sandbox: str = option("", "NAME", "for the server's own broker: where AgentEnv deploys, such as local or fork")
    episode_api: bool = option(False, "", "for the server's own broker: play no AgentEnv task in the fast lane")
    reward: str = option("", "STEP", "for the server's own broker: the score that is the reward")
    capacity: Positive | None = option(None, "N", "for the server's own broker: most episodes at once")
    replay: bool = option(False, "", "for the server's own broker: rebuild lost episodes, and score recorded ones anew")
    job: Name = option("", "NAME", "the job of every Gym run (default: each run is a job of its own)")
    mcp: bool = option(False, "", "also serve each episode's tools over MCP")
    package: str = option("", "PATH|URL", "where Gym installs episode-broker from (default: where this copy came from)")
    play_all: bool = option(False, "", "play every task to learn its tools, even where a toolset or a sample tells")
    force: bool = option(False, "", "overwrite files that were edited")

    def for_facade(self) -> dict[str, Any]:
        """A token's file is named, and never read into an export."""
        return self._given("job", "mcp", *(DialOptions.model_fields if self.broker else ()))

    def for_own_broker(self) -> dict[str, Any]:
        return self._given("sandbox", "episode_api", "reward", "capacity", "replay")

    def for_seeds(self) -> dict[str, Any]:
        return self._given("instructions", "reset", "observe")

    def _given(self, *names: str) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(names), exclude_defaults=True)
