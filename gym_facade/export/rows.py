"""A bundle's rows, in the shape of either of Gym's flows."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from broker.episodes import MAX_BODY_BYTES, MIB, BrokerError, Task, Tool
from gym_facade.export.folder import Content
from gym_facade.export.names import Names
from gym_facade.export.splits import Splits
from gym_facade.export.toolsets import Toolsets

_PARAMS = "responses_create_params"

Fields = dict[str, Any]


def row_files(names: Names, splits: Splits, toolsets: Toolsets, *, seeded: bool = False) -> dict[str, Content]:
    """A seeded task has its row's fields with it. Any other row names a task of the broker's catalog."""
    lines = functools.partial(_lines, names, toolsets, _own_fields if seeded else _reference)
    return {names.rows(split): functools.partial(lines, tasks) for split, tasks in splits.tasks.items()}


def _lines(
    names: Names, toolsets: Toolsets, fields_of: Callable[[Task], Fields], tasks: Sequence[Task]
) -> Iterator[str]:
    for task in tasks:
        line = json.dumps(_row(names, task, toolsets.of(task), fields_of(task))) + "\n"
        if len(line) > MAX_BODY_BYTES:
            raise BrokerError(
                f"the row of {task.split}[{task.index}] is over {MAX_BODY_BYTES // MIB} MiB, which no seed may be. "
                "Shorten its prompt."
            )
        yield line


def _own_fields(task: Task) -> Fields:
    fields: Fields = json.loads(task.row)
    return fields


def _reference(task: Task) -> Fields:
    reference = {"split": task.split, "index": task.index, "task_id": task.task_id}
    if task.digest:  # a broker or a worker of the first release tells of none
        reference["task_digest"] = task.digest
    return reference


def _row(names: Names, task: Task, tools: Sequence[Tool], fields: Fields) -> Fields:
    params = _params(task, tools)
    if not names.typed:
        return {_PARAMS: params, **fields, "agent_ref": {"type": "responses_api_agents", "name": names.agent}}
    return {
        "task_id": {"taskset": names.server, "task_id": task.task_id or f"{task.split}-{task.index}"},
        "task_input": {_PARAMS: params, "task_data": fields},
    }


def _params(task: Task, tools: Sequence[Tool]) -> dict[str, Any]:
    system = [{"role": "system", "content": task.system_prompt}] if task.system_prompt else []
    return {"input": [*system, {"role": "user", "content": task.prompt}], "tools": list(map(_function, tools))}


def _function(tool: Tool) -> dict[str, Any]:
    described = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", **described, "strict": False}
