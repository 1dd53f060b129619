"""A bundle's rows, in the shape of either of Gym's flows."""

import json
from typing import Any

from broker.episodes import Task, Tool
from gym_facade.export.names import Names
from gym_facade.export.splits import Splits

_PARAMS = "responses_create_params"


def row_files(names: Names, splits: Splits, toolsets: dict[str, list[Tool]]) -> dict[str, str]:
    files = {}
    for split, tasks in splits.tasks.items():
        rows = (_row(names, task, toolsets[task.toolset]) for task in tasks)
        files[names.rows(split)] = "".join(json.dumps(row) + "\n" for row in rows)
    return files


def _row(names: Names, task: Task, tools: list[Tool]) -> dict[str, Any]:
    params = _params(task, tools)
    reference = {"split": task.split, "index": task.index, "task_id": task.task_id}
    if not names.typed:
        return {_PARAMS: params, **reference, "agent_ref": {"type": "responses_api_agents", "name": names.agent}}
    return {
        "task_id": {"taskset": names.server, "task_id": task.task_id or f"{task.split}-{task.index}"},
        "task_input": {_PARAMS: params, "task_data": reference},
    }


def _params(task: Task, tools: list[Tool]) -> dict[str, Any]:
    system = [{"role": "system", "content": task.system_prompt}] if task.system_prompt else []
    return {"input": [*system, {"role": "user", "content": task.prompt}], "tools": list(map(_function, tools))}


def _function(tool: Tool) -> dict[str, Any]:
    described = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", **described, "strict": False}
