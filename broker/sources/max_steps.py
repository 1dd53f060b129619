"""How often Gym's agent may call the model in one rollout. Under NeMo RL nothing else stops a model that loops.

AgentEnv limits each prompt of a task, with `max_turns`. Gym has one limit for a whole rollout and for every task, so it
gets the largest of the tasks' sums, and cuts no task shorter than its author allowed.
"""

import json
import unicodedata
from collections.abc import Collection
from pathlib import Path

from broker.console.options import read_text
from broker.episodes import DEFAULT_MAX_STEPS, MAX_BODY_BYTES, BrokerError


def bundles_max_steps(bundle: Path, task_ids: Collection[str]) -> int | None:
    """None unless one of these tasks has a `max_turns`. Beside one that has, a prompt with none gets the default."""
    paths = (path for path in bundle.glob("tasks/*.json") if unicodedata.normalize("NFC", path.stem) in task_ids)
    tasks = [_max_turns(path) for path in paths]
    if not any(map(any, tasks)):
        return None
    return max(map(_whole_task, tasks))


def _whole_task(max_turns: list[int]) -> int:
    if not any(max_turns):
        return DEFAULT_MAX_STEPS
    return sum(limit or DEFAULT_MAX_STEPS for limit in max_turns)


def _max_turns(task: Path) -> list[int]:
    """For each prompt, or 0."""
    try:
        steps = json.loads(read_text(task, "the task", MAX_BODY_BYTES))
        limits = [int(step.get("max_turns") or 0) for step in steps if step.get("type") == "prompt_agent"]
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise BrokerError(f"cannot read max_turns in {task}: {error}. Correct it, or pass --max-steps.") from None
    if any(limit < 0 for limit in limits):
        raise BrokerError(f"a max_turns in {task} is negative. Correct it, or pass --max-steps.")
    return limits
