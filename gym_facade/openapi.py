"""What /openapi.json says of the POST routes, which read their own bodies and so tell FastAPI nothing.

The examples are requests to the example bundle, examples/workshop. Those of one flow make a rollout when they are sent
in the order seed, tool, verify, close, each with the cookie of the reply before.
"""

from typing import Any

from broker.episodes import MAX_ARGUMENT_BYTES, MAX_BODY_BYTES, MIB
from gym_facade.cookie import NAME
from gym_facade.rows import PARAMS

Schema = dict[str, Any]

DESCRIPTION = f"""\
NeMo Gym's routes for a resources server, played on an episode-broker.

A rollout is a seed, any number of tool calls, and a verify. Send each with the cookie `{NAME}` of the reply before.
Any path may follow `/ng-rollout/ID`. In Gym's legacy flow the seed is a row. In its typed flow the caller names the
episode, once, and closes it at the end. The examples play the bundle `examples/workshop`.
"""

_TOOLS = [{"type": "function", "name": name} for name in ("view", "book", "cancel", "end_turn")]
_PROMPT = {PARAMS: {"input": [{"role": "user", "content": "Book as much value as you can."}], "tools": _TOOLS}}
_TASK = {"split": "all", "index": 0, "task_id": "day-00"}
_TYPED_NAMES = {"resources_session_id": "session-1", "episode_id": {"rollout_id": "rollout-1", "attempt": 0}}
_TYPED_SEED = _TYPED_NAMES | {"task_id": {"taskset": "workshop", "task_id": "day-00"}, "task_data": _TASK}
_TRANSCRIPT = {
    "output": [
        {"type": "function_call", "call_id": "call_1", "name": "view", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call_1", "output": "..."},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Booked value: 0"}]},
    ]
}
_VERIFY = _PROMPT | _TASK | {"response": _TRANSCRIPT}


def _field(kind: str | list[str], description: str) -> Schema:
    return {"type": kind, "description": description}


def _object(properties: Schema, *required: str) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _body(schema: Schema, **examples: object) -> Schema:
    named = {name: {"value": value} for name, value in examples.items()}
    return {"content": {"application/json": {"schema": schema, "examples": named}}}


def _json(description: str, schema: Schema) -> Schema:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _text(description: str) -> Schema:
    return {"description": description, "content": {"text/plain": {"schema": {"type": "string"}}}}


def _error(description: str) -> Schema:
    return _json(description, _object({"detail": _field("string", "The cause, and what to change.")}, "detail"))


def _parameter(name: str, place: str, description: str, *, required: bool = False) -> Schema:
    return {"name": name, "in": place, "description": description, "required": required, "schema": {"type": "string"}}


_COOKIE = _parameter(NAME, "cookie", "As the last reply set it.")
_ROW_FIELDS = {
    PARAMS: _field("object", "The model's request. Its `tools` must include all that the episode offers."),
    "split": _field("string", "The task's split. A Gym server as the source has none, and is given the whole row."),
    "index": _field("integer", "The task's place in its split, from 0."),
    "task_id": _field("string", "If given, it names the task within the split, even if its index has moved."),
    "task_digest": _field("string", "If given, the rollout is masked once the task's definition has changed."),
}
_RETRY_FIELDS = {
    "_ng_group_id": _field("string", "The group of rollouts that share a prompt. It is the same on every try."),
    "_ng_rollout_index": _field("integer", "The rollout's place in its group."),
    "_ng_group_attempt": _field("integer", "Higher on a retry, which ends the episode of the earlier try."),
}
_SESSION_FIELD = {"resources_session_id": _field("string", "Typed flow: the caller's name for the episode.")}
_NAME_FIELDS = _SESSION_FIELD | {"episode_id": _field("object", "Typed flow: `rollout_id` and `attempt`.")}
_TYPED_TASK_FIELDS = {
    "task_id": _field("object", "`taskset` and `task_id`."),
    "task_data": _object(_ROW_FIELDS),
}
_FAILURE_FIELDS = {
    "mask_sample": _field("boolean", "The episode failed through no fault of the model's. Leave it out of training."),
    "instance_config": _field("object", "The request's, with `mask_sample` again, where NeMo RL reads it."),
    "failure_kind": _field(["string", "null"], "What sort of failure masked it."),
    "failure_reason": _field(["string", "null"], "What happened, in words."),
    "broker_episode": _field("string", "If it is masked: the episode's id at the broker."),
    "broker_version": _field("string", "The version of the bundle that it was played on. Empty if none is known."),
}
_SCORE_FIELDS = {
    "reward": _field("number", "0 if it is masked, and then no score."),
    "reward_components": _field("object", "Parts that add up to the reward, if the bundle has any."),
    "scores": _field("object", "All that the episode recorded. Each is also a top-level field."),
    "_ng_failure_class": _field("string", "If it is masked, in the legacy flow: makes Gym's resume play it again."),
}

_BAD_BODIES = {
    "400": _error("The body is not JSON, or is nested too deeply."),
    "413": _error(f"The body is over {MAX_BODY_BYTES // MIB} MiB."),
    "422": _error("The body is not this route's."),
}
_MASK_AS_ERROR = {"502": _json("With `--masked-as-error`: the episode is masked.", _object(_FAILURE_FIELDS))}

SEED_SESSION = {
    "description": "Starts an episode, and sets its cookie. A bad row is seeded too, and masked at its verify.",
    "requestBody": _body(
        {
            "anyOf": [
                _object(_ROW_FIELDS | _RETRY_FIELDS),
                _object(_NAME_FIELDS | _TYPED_TASK_FIELDS, *_NAME_FIELDS, "task_data"),
            ]
        },
        legacy=_PROMPT | _TASK,
        typed=_TYPED_SEED,
    ),
    "responses": {
        "200": _json(
            "The episode is seeded. It may still be deploying.",
            _object(
                {
                    **_SESSION_FIELD,
                    "mcp": _field("object", "With `--mcp`: how to reach the episode's tools at /mcp."),
                    "resources_tools": _field("object", "The same, in the typed flow."),
                }
            ),
        ),
        "409": _error("It came with another open episode's cookie, or names an episode that was closed."),
        **_BAD_BODIES,
        **_MASK_AS_ERROR,
    },
}

TOOL = {
    "description": "Calls a tool of the episode's. The model's mistakes, such as an unknown tool, come back as text.",
    "parameters": [
        _parameter("tool", "path", "The tool's name.", required=True) | {"example": "view"},
        _parameter("Idempotency-Key", "header", "A call that repeats a key is answered as before, and does not run."),
        _COOKIE,
    ],
    "requestBody": _body(_field("object", "The tool's arguments."), legacy={}, typed={}),
    "responses": {
        "200": _text("What the model reads. A Gym server as the source sets its own status and media type."),
        "400": _error("It came without a cookie."),
        "413": _error(f"The arguments are over {MAX_ARGUMENT_BYTES // MIB} MiB."),
        "502": _text("With `--masked-as-error`: the episode is masked."),
    },
}

VERIFY = {
    "description": "Scores the episode, and frees its slot. It must repeat the seeded row's fields.",
    "parameters": [_COOKIE],
    "requestBody": _body(
        _object(
            _ROW_FIELDS | {"response": _field("object", "What the model said and called, under `output`.")},
            PARAMS,
            "response",
        ),
        legacy=_VERIFY,
        typed=_VERIFY,
    ),
    "responses": {
        "200": _json(
            "The request as it came, with the verdict added.",
            _object(_SCORE_FIELDS | _FAILURE_FIELDS, "reward", "mask_sample", "instance_config"),
        ),
        **_BAD_BODIES,
        **_MASK_AS_ERROR,
    },
}

CLOSE_SESSION = {
    "description": (
        "Ends the episode, unless it has ended. The legacy flow names it by its cookie alone, which a model could send"
        " too, so there it is scored as it stands, or stays open if that needs a transcript."
    ),
    "parameters": [_COOKIE],
    "requestBody": _body(_object(_NAME_FIELDS), legacy={}, typed=_TYPED_NAMES),
    "responses": {"200": _json("It has ended, or never began.", _object(_SESSION_FIELD)), **_BAD_BODIES},
}

AGGREGATE_METRICS = {
    "description": "A Gym source's own statistics, or else Gym's. Without nemo-gym, those of the reward alone.",
    "requestBody": _body(
        _object({"verify_responses": _field("array", "Verify replies.")}, "verify_responses"),
        two_tasks={"verify_responses": [{"_ng_task_index": 0, "reward": 1.0}, {"_ng_task_index": 1, "reward": 0.5}]},
    ),
    "responses": {
        "200": _json(
            "The statistics.",
            _object(
                {
                    "key_metrics": _field("object", "The means."),
                    "agent_metrics": _field("object", "Over all rollouts."),
                    "group_level_metrics": _field("array", "For each task."),
                }
            ),
        ),
        **_BAD_BODIES,
    },
}
