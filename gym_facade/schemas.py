"""What /openapi.json says of the POST routes. Nothing here runs for a request: they read their own bodies, for speed.

The examples are requests to the example bundle, examples/workshop. Those of one flow make a rollout when they are sent
in the order seed, tool, verify, close, each with the cookie of the reply before.
"""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Cookie, Header, Path, Response
from pydantic import BaseModel, Field

from broker.episodes import MAX_ARGUMENT_BYTES, MAX_BODY_BYTES, MIB
from gym_facade.cookie import NAME

DESCRIPTION = f"""\
NeMo Gym's routes for a resources server, played on an episode-broker.

A rollout is a seed, any number of tool calls, and a verify. Send each with the cookie `{NAME}` of the reply before.
Any path may follow `/ng-rollout/ID`. In Gym's legacy flow the seed is a row. In its typed flow the caller names the
episode, once, and closes it at the end. The examples play the bundle `examples/workshop`.
"""

Object = dict[str, Any]


def _optional(description: str, alias: str | None = None) -> Any:
    return Field(None, description=description, alias=alias)


class Row(BaseModel):
    responses_create_params: Object = _optional("The model's request. Its `tools` must include all of the episode's.")
    split: str = _optional("The task's split. A Gym server as the source has none, and is given the whole row.")
    index: int = _optional("The task's place in its split, from 0.")
    task_id: str = _optional("If given, it names the task within the split, even if its index has moved.")
    task_digest: str = _optional("If given, the rollout is masked once the task's definition has changed.")


class LegacySeed(Row):
    group: str = _optional("The group of rollouts that share a prompt. It is the same on every try.", "_ng_group_id")
    sibling: int = _optional("The rollout's place in its group.", "_ng_rollout_index")
    attempt: int = _optional("Higher on a retry, which ends the episode of the earlier try.", "_ng_group_attempt")


class TypedSeed(BaseModel):
    resources_session_id: str = Field(description="The caller's name for the episode.")
    episode_id: Object = Field(description="`rollout_id` and `attempt`.")
    task_id: Object = _optional("`taskset` and `task_id`.")
    task_data: Row


class Session(BaseModel):
    resources_session_id: str = _optional("Typed flow: the caller's name for the episode.")


class Seeded(Session):
    mcp: Object = _optional("With `--mcp`: how to reach the episode's tools at /mcp.")
    resources_tools: Object = _optional("The same, in the typed flow.")


class Verify(Row):
    responses_create_params: Object = Field(description="The model's request, as the seed had it.")
    response: Object = Field(description="What the model said and called, under `output`.")


class Ending(BaseModel):
    mask_sample: bool = Field(description="It failed through no fault of the model's. Leave it out of training.")
    instance_config: Object = Field(description="The request's, with `mask_sample` again, where NeMo RL reads it.")
    failure_kind: str | None = Field(description="What sort of failure masked it.")
    failure_reason: str | None = Field(description="What happened, in words.")
    broker_episode: str = Field(description="The episode's id at the broker.")
    broker_version: str = Field(description="The version of the bundle that it was played on. Empty if none is known.")


class Verdict(Ending):
    reward: float = Field(description="0 if it is masked, and then no score.")
    reward_components: Object = _optional("Parts that add up to the reward, if the bundle has any.")
    scores: Object = _optional("All that the episode recorded. Each is also a top-level field.")
    kind: str = _optional("Legacy flow, if it is masked: makes Gym's resume play it again.", "_ng_failure_class")
    reason: str = _optional("Legacy flow, if it is masked: what Gym prints.", "_ng_failure_message")


class Close(Session):
    episode_id: Object = _optional("Typed flow: `rollout_id` and `attempt`.")


class Results(BaseModel):
    verify_responses: list[Object] = Field(description="Verify replies.")


class Statistics(BaseModel):
    key_metrics: Object = _optional("The means.")
    agent_metrics: Object = _optional("Over all rollouts.")
    group_level_metrics: list[Object] = _optional("For each task.")


class Error(BaseModel):
    detail: str = Field(description="The cause, and what to change.")


_TOOLS = [{"type": "function", "name": name} for name in ("view", "book", "cancel", "end_turn")]
_PARAMS = {"input": [{"role": "user", "content": "Book as much value as you can."}], "tools": _TOOLS}
_TASK = {"split": "all", "index": 0, "task_id": "day-00"}
_ROW = {"responses_create_params": _PARAMS, **_TASK}
_TYPED_NAMES = {"resources_session_id": "session-1", "episode_id": {"rollout_id": "rollout-1", "attempt": 0}}
_TYPED_SEED = _TYPED_NAMES | {"task_id": {"taskset": "workshop", "task_id": "day-00"}, "task_data": _TASK}
_TRANSCRIPT = [
    {"type": "function_call", "call_id": "call_1", "name": "view", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "call_1", "output": "..."},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Booked value: 0"}]},
]
_VERIFY = _ROW | {"response": {"output": _TRANSCRIPT}}
_RESULTS = {"verify_responses": [{"_ng_task_index": 0, "reward": 1.0}, {"_ng_task_index": 1, "reward": 0.5}]}


def _body(**examples: object) -> Any:
    """No body at all is an empty object."""
    return Body(default_factory=dict, openapi_examples={name: {"value": value} for name, value in examples.items()})


def _json(model: type[BaseModel], description: str) -> Object:
    return {"description": description, "model": model}


def _text(description: str) -> Object:
    return {"description": description, "content": {"text/plain": {"schema": {"type": "string"}}}}


_REPEATED_KEY = "A call that repeats a key is answered as before, and does not run."
_MASKED = "With `--masked-as-error`: the episode is masked."
_BAD_BODIES: dict[int | str, Object] = {
    400: _json(Error, "The body is not JSON, or is nested too deeply."),
    413: _json(Error, f"The body is over {MAX_BODY_BYTES // MIB} MiB."),
    422: _json(Error, "The body is not this route's."),
}
LastCookie = Annotated[str, Cookie(alias=NAME, default_factory=str, description="As the last reply set it.")]

router = APIRouter(
    default_response_class=Response,
    generate_unique_id_function=lambda route: route.name,
    responses={"default": _json(Error, "The caller may not use this facade (403), or the facade failed.")},
)


@router.post(
    "/seed_session",
    responses={
        200: _json(Seeded, "The episode is seeded. It may still be deploying."),
        409: _json(Error, "It came with another open episode's cookie, or names an episode that was closed."),
        502: _json(Ending, _MASKED),
        **_BAD_BODIES,
    },
)
def seed_session(seed: Annotated[LegacySeed | TypedSeed, _body(legacy=_ROW, typed=_TYPED_SEED)]) -> None:
    """Starts an episode, and sets its cookie. A bad row is seeded too, and masked at its verify."""


@router.post(
    "/{tool}",
    responses={
        200: _text("What the model reads. A Gym server as the source sets its own status and media type."),
        400: _json(Error, "It came without a cookie."),
        413: _json(Error, f"The arguments are over {MAX_ARGUMENT_BYTES // MIB} MiB."),
        502: _text(_MASKED),
    },
)
def tool(
    tool: Annotated[str, Path(description="The tool's name.", openapi_examples={"view": {"value": "view"}})],
    arguments: Annotated[Object, _body(legacy={}, typed={})],
    cookie: LastCookie,
    key: Annotated[str, Header(alias="Idempotency-Key", description=_REPEATED_KEY)] = "",
) -> None:
    """Calls a tool. The body is its arguments. The model's mistakes, such as an unknown tool, come back as text."""


@router.post(
    "/verify",
    responses={
        200: _json(Verdict, "The request as it came, with the verdict added."),
        502: _json(Ending, _MASKED),
        **_BAD_BODIES,
    },
)
def verify(request: Annotated[Verify, _body(legacy=_VERIFY, typed=_VERIFY)], cookie: LastCookie) -> None:
    """Scores the episode, and frees its slot. It must repeat the seeded row's fields."""


@router.post("/close_session", responses={200: _json(Session, "It has ended, or never began."), **_BAD_BODIES})
def close_session(names: Annotated[Close, _body(legacy={}, typed=_TYPED_NAMES)], cookie: LastCookie) -> None:
    """Ends the episode, unless it has ended. The legacy flow names it by its cookie alone, which a model could send
    too, so there it is scored as it stands, or stays open if that needs a transcript."""


@router.post("/aggregate_metrics", responses={200: _json(Statistics, "The statistics."), **_BAD_BODIES})
def aggregate_metrics(results: Annotated[Results, _body(two_tasks=_RESULTS)]) -> None:
    """A Gym source's own statistics, or else Gym's. Without nemo-gym, those of the reward alone."""
