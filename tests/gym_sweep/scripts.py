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


def groups_for(shipped):
    """The scripts, in groups that must be played at the same time.

    Each row has a made-up script, and its recording if there is one. The first row is also played with a model's
    mistakes, and with a judge that fails.
    """
    recordings = [each for each in shipped.examples("example_rollouts.jsonl") if each.get("response")]
    rows = shipped.examples("example.jsonl")
    made_up = [_made_up(row, _recording_of(row, index, recordings)) for index, row in enumerate(rows)]
    if "fire_after" in shipped.settings:  # it grades one batch of different problems
        return [made_up]
    scripts = made_up + [each._replace(response=_recorded_response(each)) for each in made_up if each.recording]
    first = made_up[0]
    scripts.append(first._replace(response=response_of([*_mistakes(first.row), message(_answer(first.row))])))
    if shipped.models:
        scripts.append(first._replace(response=response_of([message(f"\\boxed{{{BREAKS_THE_JUDGE}}}")])))
    siblings = shipped.settings.get("num_rollouts_per_prompt", 1)
    return [[script, *(_varied(script, sibling) for sibling in range(1, siblings))] for script in scripts]


def message(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "message", "role": "assistant", "status": "completed", "content": content}


def response_of(output):
    fields = {"id": "scripted", "object": "response", "created_at": 0, "model": "scripted", "output": output}
    return fields | {"parallel_tool_calls": False, "tool_choice": "auto", "tools": []}


def _made_up(row, recording):
    if not _prompt(row):  # Gym makes it from a template
        params = recording.get(PARAMS) or {"input": row.get("question") or "Go on."}
        row = row | {PARAMS: params}
    calls = _expected_calls(row) or [_call(tool["name"], _arguments(tool)) for tool in _tools(row)]
    return Script(row, response_of([*calls, message(_answer(row))]), recording)


def _recorded_response(script):
    """Some recordings lack fields that Gym now requires."""
    response = script.recording["response"]
    usage = response.get("usage") or {}
    return response_of([]) | response | {"usage": usage if "input_tokens_details" in usage else None}


def _varied(script, sibling):
    output = [*script.response["output"], message(f"This is try {sibling}.")]
    return script._replace(response=script.response | {"output": output})


def _recording_of(row, index, recordings):
    """The one with the row's prompt. Where the prompt has been changed since, the one in the row's place."""
    same_prompt = [each for each in recordings if _prompt(row) and _prompt(each)[-1:] == _prompt(row)[-1:]]
    same_place = [each for place, each in enumerate(recordings) if each.get("_ng_task_index", place) == index]
    return next(iter([each for each in same_prompt if each in same_place] + same_prompt + same_place), {})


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


def _expected_calls(row):
    """Those that the row's answer key lists."""
    listed = row["ground_truth"] if isinstance(row.get("ground_truth"), list) else [row.get("expected_action")]
    calls = [each for each in listed if isinstance(each, dict) and isinstance(each.get("arguments"), str)]
    return [_call(each["name"], json.loads(each["arguments"])) for each in calls]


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
