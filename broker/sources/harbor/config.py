"""A task's task.toml. As in Harbor, a key that is not known is ignored."""

import math
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from broker.console.options import Count, Positive, Seconds, SecondsOrZero, lower_case, problem_in, read_text
from broker.episodes import BrokerError

CONFIG = "task.toml"

_SIZE = re.compile(r"(\d+\.?\d*)([KMG])")
_MIB_IN = {"K": 1 / 1024, "M": 1, "G": 1024}


def _in_mib(size: object) -> object:
    if not isinstance(size, str):
        return None  # Harbor ignores it
    found = _SIZE.fullmatch(size.strip().upper())
    if not found:
        raise ValueError("it must be a size such as 2G or 512M")
    return math.floor(float(found[1]) * _MIB_IN[found[2]])


def _one_folder(name: str) -> str:
    if name in ("", ".", "..") or "/" in name:
        raise ValueError("it must be the name of a folder in steps/")
    return name


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it must not hold a NUL character")
    return text


Text = Annotated[str, AfterValidator(_no_nul)]
Variables = dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Text]
User = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_no_nul)]
Network = Annotated[Literal["public", "no-network", "allowlist"], lower_case]
Size = Annotated[Positive | None, BeforeValidator(_in_mib)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Healthcheck(_Table):
    command: Text
    interval_sec: SecondsOrZero = 5.0
    timeout_sec: Seconds = 30.0
    start_period_sec: SecondsOrZero = 0.0
    start_interval_sec: SecondsOrZero = 5.0
    retries: Count = 3


class Environment(_Table):
    docker_image: Text | None = None
    build_timeout_sec: Seconds = 600.0
    memory_mb: Positive | None = None
    storage_mb: Positive | None = None
    workdir: Text | None = None
    env: Variables = Field(default_factory=dict)
    healthcheck: Healthcheck | None = None
    network_mode: Network | None = None
    # Older spellings
    allow_internet: bool = True
    memory: Size = None
    storage: Size = None
    # What we lack
    os: Annotated[Literal["linux", "windows"], lower_case] = "linux"
    gpus: Count = 0
    tpu: Any = None
    mcp_servers: list[Any] = Field(default_factory=list)
    skills_dir: str | None = None

    @property
    def network(self) -> str:
        return self.network_mode or ("public" if self.allow_internet else "no-network")


class Agent(_Table):
    timeout_sec: Seconds | None = None
    user: User | None = None
    network_mode: Network | None = None


class Verifier(_Table):
    timeout_sec: Seconds = 600.0
    user: User | None = None
    network_mode: Network | None = None
    env: Variables = Field(default_factory=dict)
    environment_mode: Annotated[Literal["shared", "separate"], lower_case] | None = None
    environment: Any = None

    @property
    def mode(self) -> str | None:
        return self.environment_mode or (None if self.environment is None else "separate")


class Solution(_Table):
    env: Variables = Field(default_factory=dict)


class StepTable(_Table):
    name: Annotated[Text, AfterValidator(_one_folder)]
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    min_reward: float | dict[str, float] | None = None
    healthcheck: Healthcheck | None = None


class Config(_Table):
    environment: Environment = Environment()
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    solution: Solution = Solution()
    steps: list[StepTable] = Field(default_factory=list)
    multi_step_reward_strategy: Annotated[Literal["mean", "final"], lower_case] = "mean"


def read_config(folder: Path) -> Config:
    path = folder / CONFIG
    try:
        return Config.model_validate(tomllib.loads(read_text(path, "the task's config")))
    except ValidationError as errors:
        error = errors.errors()[0]
        keys = (str(key) for key in error["loc"] if "[" not in str(key))  # pydantic names a union's members too
        raise BrokerError(f"{path}: {'.'.join(keys)} {problem_in(error)}.") from None
    except (ValueError, RecursionError) as error:
        raise BrokerError(f"{path} is not valid TOML: {error}.") from None
