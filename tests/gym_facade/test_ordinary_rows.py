"""Rows and transcripts as they really come: through data frames, in other shapes, or cut off."""

import io
import json

import pandas as pd
import pytest

from broker.episodes import Catalog, EpisodeFailed, Task, TaskIndex
from broker.rows.messages import last_reply
from broker.rows.row import Row
from gym_facade.bodies import read_object

CALL = {"type": "function_call", "name": "act", "arguments": "{}"}
RESULT = {"type": "function_call_output", "output": "ok"}
REASONING = {"type": "reasoning", "summary": []}


def said(text, role="assistant"):
    return {"type": "message", "role": role, "content": [{"type": "output_text", "text": text}]}


def found(tasks, row):
    return TaskIndex(Catalog(tasks)).find(Row(read_object(json.dumps(row).encode()).fields).task)


@pytest.mark.parametrize("split", ["train", "2024", "01"])
@pytest.mark.parametrize("ids", [["100", "101"], ["100", ""], ["007", "1.50"], ["1e3", "2"], [str(2**70), "1"]])
def test_rows_that_went_through_pandas_name_the_same_tasks(split, ids):
    tasks = [Task(split, index, task_id) for index, task_id in enumerate(ids)]
    written = [{"split": task.split, "index": task.index, "task_id": task.task_id or None} for task in tasks]
    lines = "\n".join(map(json.dumps, [*written, {"note": "a row of another server"}]))
    *rows, _ = pd.read_json(io.StringIO(lines), lines=True).to_dict("records")
    assert [found(tasks, row) for row in rows] == tasks


@pytest.mark.parametrize(
    ("written", "own"), [(101.0, "100"), (100.5, "100"), (2**53 + 1, str(2**53)), ("a", ""), ({"id": 1}, "1")]
)
def test_another_tasks_id_is_still_refused(written, own):
    with pytest.raises(EpisodeFailed, match="Export the rows again"):
        found([Task("train", 0, own)], {"split": "train", "index": 0, "task_id": written})


def test_a_row_names_a_task_by_its_index_and_not_by_its_place():
    tasks = [Task("test", index) for index in (7, 1, 2)]
    assert [found(tasks, {"split": "test", "index": task.index}) for task in tasks] == tasks
    for absent in (0, 3, 8):
        with pytest.raises(EpisodeFailed, match=f"no index {absent}. It has 1 to 7, with gaps"):
            found(tasks, {"split": "test", "index": absent})


def test_tools_count_in_either_apis_shape_and_with_gaps_filled_by_null():
    tools = [
        {"type": "function", "name": "responses", "function": None},
        {"type": "function", "name": None, "function": {"name": "chat", "description": "Talks.", "parameters": None}},
        {"type": "function", "name": "filled", "function": {"name": None}},
        {"type": "web_search", "name": None},
    ]
    row = {"responses_create_params": {"tools": tools}}
    assert Row(row).tool_names == ["responses", "chat", "filled"]
    assert [tool.description for tool in Row.parse(json.dumps(row).encode()).tools] == ["", "Talks.", ""]


@pytest.mark.parametrize(
    ("items", "reply"),
    [
        ([said("Maybe 42."), CALL, RESULT, REASONING, said("It is 41.")], "It is 41."),
        ([said("It is 41."), REASONING], "It is 41."),
        ([{"type": None, "role": "assistant", "content": "It is 41."}], "It is 41."),
        ([said("Maybe 42."), CALL, RESULT, REASONING], ""),
        ([said("Maybe 42."), CALL, RESULT], ""),
        ([said("Maybe 42."), CALL], ""),
        ([said("Maybe 42."), said("Are you sure?", role="user"), REASONING], ""),
    ],
)
def test_only_the_message_that_the_model_ended_with_is_its_reply(items, reply):
    assert last_reply({"output": items}) == reply
