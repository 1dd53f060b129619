"""One task's folder, with what each step inherits filled in. A task without steps has one."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from broker.console.options import read_text
from broker.episodes import MAX_OUTPUT_BYTES, BrokerError
from broker.sandbox.programs import inherited_variables
from broker.sources.harbor.config import CONFIG, Config, Healthcheck, StepTable, read_config
from broker.sources.terminal.hidden_tests import PLAIN_SCORE

INSTRUCTION = "instruction.md"

_CANARIES = re.compile(r"\A(?:[^\S\n]*(?:<!--.*canary.*-->|#.*canary.*)[^\S\n]*\n)*(?:[^\S\n]*\n)*", re.IGNORECASE)
"""Lines that mark a benchmark's files, and that Harbor hides from the model."""
_FROM_THE_HOST = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


class Lacking(Exception):
    """The task needs what the message names."""


@dataclass(frozen=True)
class Step:
    instruction: str
    folder: Path
    """It may hold a `workdir`, which is put in place before the step's turn."""
    tests: tuple[Path, ...]
    solution: Path | None
    healthcheck: Healthcheck | None
    min_scores: Mapping[str, float]
    """Below any of these, no further step is played."""
    user: str | None
    timeout: float | None
    network: str
    tests_user: str | None
    tests_timeout: float
    tests_network: str
    tests_variables: Mapping[str, str]


@dataclass(frozen=True)
class HarborTask:
    name: str
    folder: Path
    config: Config
    variables: Mapping[str, str]
    steps: tuple[Step, ...]

    @property
    def context(self) -> Path:
        return self.folder / "environment"


def read_task(folder: Path) -> HarborTask:
    """Raises `Lacking`, or `BrokerError` if it is malformed."""
    config = read_config(folder)
    if lack := next(_lacks(folder, config), None):
        raise Lacking(lack)
    if len({step.name for step in config.steps}) < len(config.steps):
        raise BrokerError(f"{folder / CONFIG}: two of its steps have one name. Give each its own.")
    if not config.environment.docker_image:
        _require(folder / "environment/Dockerfile", f"Add one, or name a docker_image in {CONFIG}")
    only = StepTable(name="only", agent=config.agent, verifier=config.verifier)
    steps = [_step(folder, folder / "steps" / table.name, config, table) for table in config.steps]
    steps = steps or [_step(folder, folder, config, only)]
    if "allowlist" in {network for step in steps for network in (step.network, step.tests_network)}:
        raise Lacking("an allowlist of hosts")
    if len({step.network for step in steps}) > 1:
        raise Lacking("a network that changes between steps")
    return HarborTask(folder.name, folder, config, resolved(config.environment.env), tuple(steps))


def resolved(variables: Mapping[str, str]) -> dict[str, str]:
    """A value may be ${NAME} or ${NAME:-DEFAULT}, for one of this process's. Raises `Lacking`."""
    return {name: _value(written) for name, written in variables.items()}


def _value(written: str) -> str:
    found = _FROM_THE_HOST.fullmatch(written)
    value = inherited_variables().get(found[1], found[2]) if found else written
    if found and value is None:
        raise Lacking(f"the variable {found[1]}")
    return str(value)


def _lacks(folder: Path, config: Config) -> Iterator[str]:
    environment = config.environment
    modes = [step.verifier.mode or config.verifier.mode for step in config.steps] or [config.verifier.mode]
    needs = {
        "Docker Compose": os.path.exists(folder / "environment/docker-compose.yaml"),
        "a GPU or TPU": environment.gpus or environment.tpu,
        "Windows": environment.os == "windows",
        "MCP servers": environment.mcp_servers,
        "skills": environment.skills_dir,
        "an earlier conversation": os.path.exists(folder / "trajectory.json"),
        "a separate environment for the tests": "separate" in modes,
    }
    return (what for what, is_needed in needs.items() if is_needed)


def _step(task: Path, folder: Path, config: Config, table: StepTable) -> Step:
    places = tuple(dict.fromkeys([task, folder]))
    if not os.path.isfile(task / "tests/test.sh"):
        _require(folder / "tests/test.sh", "Add one that writes /logs/verifier/reward.txt")
    solutions = [place / "solution" for place in places if os.path.isfile(place / "solution/solve.sh")]
    least = table.min_reward
    return Step(
        instruction=_instruction(folder / INSTRUCTION),
        folder=folder,
        tests=tuple(place / "tests" for place in places),
        solution=solutions[-1] if solutions else None,
        healthcheck=table.healthcheck,
        min_scores={PLAIN_SCORE: least} if isinstance(least, float) else least or {},
        user=table.agent.user or config.agent.user,
        timeout=table.agent.timeout_sec or config.agent.timeout_sec,
        network=table.agent.network_mode or config.agent.network_mode or config.environment.network,
        tests_user=table.verifier.user or config.verifier.user,
        tests_timeout=table.verifier.timeout_sec,
        tests_network=table.verifier.network_mode or config.verifier.network_mode or config.environment.network,
        tests_variables=resolved(config.verifier.env | table.verifier.env),
    )


def _instruction(path: Path) -> str:
    text = _CANARIES.sub("", read_text(path, "the instruction", MAX_OUTPUT_BYTES).replace("\r\n", "\n"))
    if not text.strip():
        raise BrokerError(f"{path} is empty. Write what the model is to do.")
    return text


def _require(path: Path, fix: str) -> None:
    if not os.path.isfile(path):
        raise BrokerError(f"{path} is missing. {fix}.")
