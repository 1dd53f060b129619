"""What the model does in each rollout of a server: what a real one was recorded doing, or else something plausible."""

import json
from typing import NamedTuple

BREAKS_THE_JUDGE = "No judge survives this reply."
PARAMS = "responses_create_params"

_ANSWER_FIELDS = ("expected_answer", "answer", "ground_truth", "reference")
_SAMPLES = {"string": "1", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


class Script(NamedTuple):
    row: dict
    response: dict
    recording: dict
    """The recorded result, if any. It holds what a server's own agent adds to the verify."""


def scripts_for(shipped):
    """One for each example row. Then the first row again: with a model's mistakes, and with a judge that fails."""
    rows = shipped.examples("example.jsonl")
    recordings = [each for each in shipped.examples("example_rollouts.jsonl") if each.get("response")]
    scripts = [_script(row, _recording_of(row, index, recordings)) for index, row in enumerate(rows)]
    if scripts:
        first = scripts[0]
        scripts.append(first._replace(response=response_of([*_mistakes(first.row), message(_answer(first.row))])))
        if shipped.models:
            failing = message(f"{BREAKS_THE_JUDGE} \\boxed{{{BREAKS_THE_JUDGE}}}")
            scripts.append(first._replace(response=response_of([failing])))
    return scripts


def message(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "message", "role": "assistant", "status": "completed", "content": content}


def response_of(output):
    fields = {"id": "scripted", "object": "response", "created_at": 0, "model": "scripted", "output": output}
    return fields | {"parallel_tool_calls": False, "tool_choice": "auto", "tools": []}


def _script(row, recording):
    # Gym makes the prompt of some rows from a template.
    prompt = recording.get(PARAMS) or {"input": [{"role": "user", "content": row.get("question") or "Go on."}]}
    row = row | {PARAMS: prompt | row.get(PARAMS, {})} if not _prompt(row) else row
    calls = [_call(tool["name"], _arguments(tool)) for tool in _tools(row)]
    return Script(row, recording.get("response") or response_of([*calls, message(_answer(row))]), recording)


def _recording_of(row, index, recordings):
    if _prompt(row):
        return next((each for each in recordings if _prompt(each) == _prompt(row)), {})
    return next((each for each in recordings if each.get("_ng_task_index") == index), {})


def _prompt(row):
    given = row.get(PARAMS, {}).get("input") or []
    return [given] if isinstance(given, str) else [_text(item.get("content")) for item in given]


def _text(content):
    return "".join(part.get("text") or "" for part in content) if isinstance(content, list) else content


def _tools(row):
    return [tool for tool in row[PARAMS].get("tools") or [] if "name" in tool]


def _arguments(tool):
    properties = (tool.get("parameters") or {}).get("properties") or {}
    return {
        name: (schema.get("enum") or [_SAMPLES.get(str(schema.get("type")))])[0] for name, schema in properties.items()
    }


def _mistakes(row):
    calls = [_call("no_such_tool", {}), _call("no.such-tool", {"x": 1})]
    for tool in _tools(row)[:1]:
        wrong_types = {name: [[None]] for name in _arguments(tool)}
        calls += [_call(tool["name"], each) for each in ({}, {}, [1], wrong_types, _arguments(tool))]
    return calls


def _call(name, arguments):
    return {"type": "function_call", "call_id": f"call-{name}", "name": name, "arguments": json.dumps(arguments)}


def _answer(row):
    fields = (row.get("verifier_metadata") or {}) | row
    answer = next((fields[name] for name in _ANSWER_FIELDS if fields.get(name)), "42")
    return f"Answer: \\boxed{{{answer}}}"
