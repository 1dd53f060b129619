"""`--reward`: how a task's scores make its reward. A score that the reward needs is never guessed or taken as 0."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

from broker.episodes import BrokerError, Failure, Kind, Verdict
from broker.parsing.values import as_finite

_FLOAT32_STEP = 2**-23
_NEGLIGIBLE = 1e-9


@dataclass(frozen=True)
class Reward:
    weights: Mapping[str, float] = field(default_factory=dict)
    """The steps whose scores count. With none, the task's only score does."""
    weighted: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads "", `STEP` or `STEP=WEIGHT,STEP=WEIGHT`."""
        text = text.strip()
        if "=" not in text and "," not in text:
            return cls({text: 1.0} if text else {})
        weights: dict[str, float] = {}
        for term in text.split(","):
            step, _, written = (part.strip() for part in term.rpartition("="))
            try:
                weight = float(written)
            except ValueError:
                weight = math.nan
            if not step or step in weights or not math.isfinite(weight):
                raise BrokerError(
                    f"--reward cannot use {term.strip()!r}. "
                    "Name one step, or give each step one finite weight, as in a=0.7,b=0.3."
                )
            weights[step] = weight
        return cls(weights, weighted=True)

    def check(self, steps: Collection[str]) -> None:
        """Raises `BrokerError` unless a task that records a score at each of `steps` has a reward."""
        if problem := self._problem(steps):
            raise BrokerError(problem)

    def verdict(self, scores: Mapping[str, object]) -> Verdict:
        """The verdict on what an episode recorded. Its `scores` are those that are finite numbers."""
        numbers = {step: as_finite(score) for step, score in scores.items()}
        finite = {step: number for step, number in numbers.items() if number is not None}

        def masked(reason: str) -> Verdict:
            return Verdict(scores=finite, failure=Failure(Kind.SCORING_FAILED, reason))

        if problem := self._problem(scores):
            return masked(problem)
        weights = self.weights or dict.fromkeys(scores, 1.0)
        for step in weights:
            if step not in finite:
                return masked(f"the score at step {step!r} is {scores[step]!r:.80}, not a finite number.")
        parts = {step: weight * finite[step] for step, weight in weights.items()}
        reward = sum(parts.values())
        if not math.isfinite(reward):
            return masked("the weighted sum of the scores is too large for a float.")
        return Verdict(reward, components=parts if self.weighted else {}, scores=finite)

    def _problem(self, steps: Collection[str]) -> str:
        choices = ", ".join(map(repr, steps))
        if not steps:
            return "the task records no score. It needs a verifier step that runs to its end."
        if not self.weights and len(steps) > 1:
            return f"the task records several scores. Pass --reward with one of {choices}, or a sum like a=0.7,b=0.3."
        if missing := [step for step in self.weights if step not in steps]:
            return f"the task records no score at step {missing[0]!r}. --reward can name: {choices}."
        return ""


def adding_up(components: Mapping[str, float], reward: float) -> dict[str, float] | None:
    """The components, or None if they are not the reward's parts.

    A sum that was taken in float32 is a little off in float64, and a trainer demands that the two agree. The largest
    component then takes up the difference. The reward never changes.
    """
    parts = dict(components)
    total = sum(parts.values())
    if not parts or math.isclose(total, reward, abs_tol=_NEGLIGIBLE):
        return parts
    rounding = (len(parts) + 1) * _FLOAT32_STEP * sum(map(abs, parts.values()))
    if not math.isfinite(rounding) or abs(reward - total) > rounding:
        return None
    largest = max(parts, key=lambda name: abs(parts[name]))
    parts[largest] += reward - total
    return parts
