"""What a run's verifiers recorded, read so that a grade that is no grade never passes for one.

AgentEnv clamps a NaN to 1, and takes only Python's own `True` for a pass. So a score is NaN here if a NaN or an
infinity went into it, and a verifier's criteria are given Python's types before AgentEnv adds them up.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from agent_env.task_step.task_step import TaskStep

from broker.parsing.values import as_finite, is_missing, native

RAW_SCORE = "raw_score"
"""Where a rubric keeps what its judge said, before that was clamped."""
_NUMBERS = ("score", "weight", RAW_SCORE)
_RESULT = "result"
_GRADES = (_RESULT, *_NUMBERS)


def plain_criteria(returned: object) -> list[dict[str, Any]]:
    """What a verifier's script returned, in Python's own types. The episode API can record no other."""
    if not isinstance(returned, Iterable):
        raise TypeError(f"verify returned {returned!r:.100}. Return a list of criteria.")
    return [
        {field: _grade(value) if field in _GRADES else native(value) for field, value in criterion.items()}
        for criterion in returned
    ]


def scores_by_step(steps: Sequence[TaskStep], verifications: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """A verification that belongs to no step goes by its own key, as in AgentEnv."""
    recorders = {getattr(step, "verifier_id", None): step for step in steps}
    scores = {}
    spoiled: set[str] = set()
    for key, verification in verifications.items():  # an aggregate comes after its sources
        step = recorders.get(key)
        sources = verification.get("source_verifier_ids") or ()
        if spoiled.intersection(sources) or any(map(is_no_grade, _grades_in(verification, step))):
            spoiled.add(key)
        score = math.nan if key in spoiled else as_finite(verification.get("score"))
        if score is not None:
            scores[step.id if step else key] = score
    return scores


def is_no_grade(value: Any) -> bool:
    """Text counts too, since AgentEnv reads a weight, a judge's score and a reward file with `float`."""
    try:
        return not math.isfinite(float(value))
    except (TypeError, ValueError):
        return value is not None and is_missing(value)
    except OverflowError:
        return True


def _grades_in(verification: Mapping[str, Any], step: TaskStep | None) -> list[object]:
    grades = [verification.get("score")]
    for criterion in verification.get("results") or ():
        if isinstance(criterion, Mapping):
            grades += map(criterion.get, _NUMBERS)
            if not isinstance(criterion.get(_RESULT), str):  # which is never read as a number, and may be the model's
                grades.append(criterion.get(_RESULT))
    if reward_file := getattr(step, "reward_path", None):
        grades.append(verification.get("extracted_files", {}).get(reward_file))
    return grades


def _grade(value: Any) -> Any:
    plain = native(value)
    if value is not None and is_missing(plain):
        return math.nan
    return float(plain) if hasattr(plain, "__float__") and not isinstance(plain, int) else plain
