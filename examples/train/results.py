"""What a run measured, as it is saved for the plot and README.md."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Self

from pydantic import BaseModel

FOLDER = Path(__file__).parents[2] / "runs"


class Estimate(BaseModel):
    mean: float
    error: float
    """The standard error."""

    @classmethod
    def of(cls, rewards: Sequence[float]) -> Self:
        return cls(mean=fmean(rewards), error=stdev(rewards) / math.sqrt(len(rewards)))

    def __str__(self) -> str:
        return f"{self.mean:.3f} ± {self.error:.3f}"


class Faults(BaseModel):
    workers_killed: int
    brokers_killed: int
    episodes_replayed: int

    def __str__(self) -> str:
        return (
            f"The faults were {self.workers_killed} kills of a worker and {self.brokers_killed} of the broker, "
            f"and {self.episodes_replayed:,} episodes were replayed."
        )


class Result(BaseModel):
    seed: int
    before: Estimate
    after: Estimate
    curve: list[float]
    """Each step's mean reward."""
    rollouts: int
    failures: list[str]
    """Why each masked rollout was."""
    weights: str
    """A hash of the trained weights."""
    seconds: float
    faults: Faults | None

    @property
    def gain(self) -> Estimate:
        return Estimate(mean=self.after.mean - self.before.mean, error=math.hypot(self.before.error, self.after.error))

    @property
    def label(self) -> str:
        return f"Seed {self.seed}, with faults" if self.faults else f"Seed {self.seed}"

    @property
    def path(self) -> Path:
        return path_of(self.seed, faults=self.faults is not None)

    def save(self) -> None:
        FOLDER.mkdir(exist_ok=True)
        self.path.write_text(self.model_dump_json())


def path_of(seed: int, *, faults: bool) -> Path:
    return FOLDER / (f"seed-{seed}-faults.json" if faults else f"seed-{seed}.json")
