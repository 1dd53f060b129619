"""Plays an episode without a model, for the compliance suite and `check`. It exercises a source; it solves nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import orjson

from broker.episodes import END_TURN, Answer, BrokerError, Catalog, EpisodeFailed, Output, Task, TaskIndex, Tool
from broker.rows.row import Row

Call = tuple[str, bytes]
"""A tool's name and its arguments as JSON."""

REPLY = "Done."
_EXAMPLES: dict[str, Any] = {"string": "example", "integer": 1, "number": 1, "boolean": True, "array": [], "null": None}


def choose_task(catalog: Catalog, wanted: Task) -> Task:
    """The task to play, from the first split unless another is named. In a split that starts later, 0 is its first."""
    if catalog.whole_rows:
        return Task("", 0, row=wanted.row or b"{}")
    if not catalog.tasks:
        raise BrokerError("the source lists no tasks. Give its catalog some, or set whole_rows.")
    try:
        tasks = TaskIndex(catalog)
        first = tasks.split(wanted.split or catalog.tasks[0].split)[0]
        return tasks.find(replace(wanted, split=first.split, index=wanted.index or max(0, first.index)))
    except EpisodeFailed as failed:
        raise BrokerError(failed.failure.reason) from None


def example_calls(tools: Sequence[Tool]) -> list[Call]:
    """A call of each tool, with its required arguments made up from its schema."""
    return [
        (tool.name, orjson.dumps(_example({**tool.parameters, "type": "object"})))
        for tool in tools
        if tool.name != END_TURN
    ]


def answer(task: Task, played: Sequence[tuple[Call, Output]] = ()) -> Answer:
    """What scoring would be given had a model made these calls."""
    if not task.row:
        return Answer(REPLY)
    items: list[dict[str, Any]] = []
    for number, ((name, arguments), output) in enumerate(played):
        call_id = f"call_{number}"
        written = arguments.decode(errors="replace")
        items.append({"type": "function_call", "call_id": call_id, "name": name, "arguments": written})
        items.append({"type": "function_call_output", "call_id": call_id, "output": output.text})
    content = [{"type": "output_text", "text": REPLY, "annotations": []}]
    items.append({"type": "message", "id": "reply", "role": "assistant", "status": "completed", "content": content})
    response = {
        "id": "script",
        "object": "response",
        "created_at": 0,
        "model": "script",
        "output": items,
        "parallel_tool_calls": False,
        "tool_choice": "auto",
        "tools": [],
    }
    request = {"responses_create_params": {"input": []}, **Row.parse(task.row).data, "response": response}
    return Answer(REPLY, orjson.dumps(request))


def _example(schema: Any) -> Any:
    match schema:
        case {"const": value} | {"enum": [value, *_]} | {"examples": [value, *_]}:
            return value
        case {"anyOf": [first, *_]} | {"oneOf": [first, *_]}:
            return _example(first)
        case {"type": [first, *_]}:
            return _example({**schema, "type": first})
        case {"type": "object", "properties": Mapping() as properties, "required": [*required]}:
            return {name: _example(properties.get(name)) for name in required}
        case {"type": "integer" | "number", "minimum": least}:
            return least
        case {"type": str(kind)} if kind in _EXAMPLES:
            return _EXAMPLES[kind]
    return {}
