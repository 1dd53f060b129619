"""What `gym-facade export` can be told."""

import contextlib
import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from broker.client.options import DialOptions
from broker.console.options import Address, Name, Positive, option
from broker.episodes import DEFAULT_MAX_STEPS
from broker.sandbox.options import SandboxOptions
from gym_facade.export.gym_version import DEFAULT_SERIES, SERIES, check_version
from gym_facade.retry.rule import DEFAULT_MAX_TRIES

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


def band_in(text: str) -> tuple[float, float]:
    low, dots, high = (each.strip() for each in text.partition(".."))
    with contextlib.suppress(ValueError):
        band = float(low or "-inf"), float(high or "inf")
        if dots and "..." not in text and band[0] <= band[1]:
            return band
    raise ValueError("it must be LOW..HIGH, such as 0.2..0.8")


def _check_band(text: str) -> str:
    band_in(text)
    return text


def server_name(bundle: str) -> str:
    """The nearest name to a bundle's that a server can have."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", bundle)
    return (name if name[:1].isalpha() else f"env_{name}")[:_MAX_NAME]


class ExportOptions(SandboxOptions, DialOptions):
    broker: Address = option("", "HOST:PORT", "the broker that the server dials (default: it runs one of its own)")
    name: Annotated[str, AfterValidator(_check_name)] = option(
        "", "NAME", "the server's name (default: the bundle's, or the config's)"
    )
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
    learnable: str = option(
        "", "ROLLOUTS", "train only on tasks whose rewards differ in this file, state folder or broker (HOST:PORT)"
    )
    band: Annotated[str, AfterValidator(_check_band)] = option(
        "", "LOW..HIGH", "with --learnable: keep instead the tasks whose mean reward is in this band"
    )
    min_plays: Positive = option(4, "N", "with --learnable: keep any task with fewer scored rollouts")
    max_steps: Positive | None = option(
        None,
        "N",
        f"most calls of the model in a rollout (default: from the tasks' max_turns, else {DEFAULT_MAX_STEPS})",
    )
    max_tries: Positive = option(DEFAULT_MAX_TRIES, "N", "most plays of a rollout that is masked, the first included")
    replicas: Positive | None = option(None, "N", "with --broker, have NeMo RL run Gym on this many nodes, as a shard")
    sandbox: str = option(
        "", "NAME", "for the server's own broker: where AgentEnv deploys, such as local, container or fork"
    )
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
        return self._given("sandbox", "episode_api", "reward", "capacity", "replay") | self.sandbox_settings()

    def for_seeds(self) -> dict[str, Any]:
        return self._given("instructions", "reset", "observe")

    def for_learnable(self) -> dict[str, Any]:
        return self._given("band", "min_plays")

    def _given(self, *names: str) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(names), exclude_defaults=True)
