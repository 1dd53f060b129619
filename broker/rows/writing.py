"""Gym's rows and results, as an export, a facade and `eval` all write them."""

from collections.abc import Sequence

import orjson

from broker.episodes import MAX_REASON_LENGTH, RECEIPT, Failure, Task, Tool, Verdict
from broker.rows.row import Fields

VERDICT_FIELDS = frozenset(
    {
        "reward",
        "reward_components",
        "mask_sample",
        "failure_kind",
        "failure_reason",
        RECEIPT,
        "broker_version",
        "instance_config",
        "_ng_failure_class",
        "_ng_failure_message",
    }
)
"""A row that was once a result may hold these, and they are never echoed."""


def reference_to(task: Task) -> Fields:
    return {"split": task.split, "index": task.index, "task_id": task.task_id, "task_digest": task.digest}


def params_of(task: Task, tools: Sequence[Tool]) -> Fields:
    system = [{"role": "system", "content": task.system_prompt}] if task.system_prompt else []
    return {"input": [*system, {"role": "user", "content": task.prompt}], "tools": list(map(_function, tools))}


def chat_tools(tools: Sequence[Tool]) -> list[Fields]:
    """As Chat Completions and chat templates take them."""
    return [{"type": "function", "function": _described(tool)} for tool in tools]


def _function(tool: Tool) -> Fields:
    return {"type": "function", **_described(tool), "strict": False}


def _described(tool: Tool) -> Fields:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def failure_marks(masked: Fields) -> Fields:
    """Gym keeps a result with these out of its rollouts file, prints the message, and plays the row again on resume."""
    return {"_ng_failure_class": masked["failure_kind"], "_ng_failure_message": masked["failure_reason"]}


def verdict_fields(verdict: Verdict, episode: str, config: object = None) -> Fields:
    """`config` is the request's `instance_config`."""
    fields: Fields = {"failure_kind": None, "failure_reason": None}
    if verdict.scores:
        fields["scores"] = verdict.scores
    if verdict.extra:
        fields |= orjson.loads(verdict.extra)
    if verdict.components:
        fields["reward_components"] = verdict.components
    if verdict.failure:
        fields.pop("reward_components", None)  # whatever `extra` said, they must add up to the 0
        if verdict.components:
            fields["reward_components"] = dict.fromkeys(verdict.components, 0.0)
        fields["failure_kind"] = verdict.failure.kind
        # A Gym server's own words stay as they are.
        fields["failure_reason"] = _reason(verdict.failure, "" if verdict.extra else f" (episode {episode})")
    fields[RECEIPT] = episode
    fields["broker_version"] = verdict.version
    # Gym reads the first flag, and NeMo RL only the second.
    masked = verdict.failure is not None
    config = fields.get("instance_config", config)
    fields["mask_sample"] = masked
    fields["instance_config"] = (config if isinstance(config, dict) else {}) | {"mask_sample": masked}
    fields["reward"] = verdict.reward
    return fields


def _reason(failure: Failure, suffix: str) -> str:
    return failure.reason[: MAX_REASON_LENGTH - len(suffix)] + suffix
