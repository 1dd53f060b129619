"""A bundle's rows, in the shapes of Gym's two flows."""

import json
from typing import Any
from urllib.parse import quote

from broker.episodes import BrokerError, Task, TaskIndex, Tool
from gym_facade.export.survey import Survey
from gym_facade.rows import PARAMS

_MAX_STEM = 200
_VALIDATION = ("validation", "valid", "val", "eval", "dev", "test")


def data_file(split: str, *, typed: bool = False) -> str:
    """Percent-encoded, so that no split's name is a path, or means anything to a shell or a config."""
    if len(stem := quote(split, safe="")) > _MAX_STEM:
        raise BrokerError(f'the split "{split[:40]}..." has too long a name for a file. Shorten it.')
    return f"data/{'typed/' if typed else ''}{stem}.jsonl"


def split_roles(splits: list[str]) -> dict[str, str]:
    """The split to train on and the one to validate on, as far as their names tell."""
    others = (split for split in splits if split not in _VALIDATION)
    roles = {
        "train": "train" if "train" in splits else next(others, None),
        "validation": next((split for split in _VALIDATION if split in splits), None),
    }
    return {role: split for role, split in roles.items() if split}


def data_files(found: Survey, agent: str, taskset: str) -> dict[str, str]:
    files = {}
    for split, tasks in TaskIndex(found.catalog).splits.items():
        legacy, typed = [], []
        for task in tasks:
            params = {PARAMS: _params(task, found.tools[task.toolset])}
            named = {"split": split, "index": task.index, "task_id": task.task_id}
            legacy.append(params | named | {"agent_ref": {"type": "responses_api_agents", "name": agent}})
            identity = {"taskset": taskset, "task_id": task.task_id or f"{split}-{task.index}"}
            typed.append({"task_id": identity, "task_input": params | {"task_data": named}})
        files[data_file(split)] = _lines(legacy)
        files[data_file(split, typed=True)] = _lines(typed)
    return files


def _params(task: Task, tools: list[Tool]) -> dict[str, Any]:
    system = [{"role": "system", "content": task.system_prompt}] if task.system_prompt else []
    return {"input": [*system, {"role": "user", "content": task.prompt}], "tools": list(map(_function, tools))}


def _function(tool: Tool) -> dict[str, Any]:
    described = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", **described, "strict": False}


def _lines(rows: list[Any]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
