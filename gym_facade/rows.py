"""What the facade needs from Gym's rows and transcripts. Any field may be missing or of the wrong type.

A transcript is the `response` of a verify request: what the model said and called, and what the tools answered.
"""

import hashlib
from typing import Any

from broker.episodes import tools_in
from broker.messages import objects_in, text_in
from gym_facade.bodies import BadRequest, dumps

PARAMS = "responses_create_params"
ITEM_FIELDS = {"type", "role", "content", "output"}
"""All that is read here of an item in a transcript."""

Fields = dict[str, Any]


def tools_shown(row: Fields) -> list[str] | None:
    params = row.get(PARAMS)
    if not isinstance(params, dict):
        return None
    return [tool.name for tool in tools_in(params)]


def typed_episode(request: Fields, job: str, bundle: str) -> str | None:
    """The id of the episode that a typed seed or close names, the same through any facade."""
    session = request.get("resources_session_id")
    if session is None:
        return None
    episode = request.get("episode_id")
    if not (isinstance(session, str) and session and isinstance(episode, dict)):
        raise BadRequest(422, "a resources_session_id is a string, and comes with an episode_id {rollout_id, attempt}.")
    identity = dumps([job, bundle, session, episode.get("rollout_id"), episode.get("attempt", 0)])
    return hashlib.sha256(identity).hexdigest()[:32]


def typed_row(seed: Fields) -> Fields:
    row = seed.get("task_data")
    if not isinstance(row, dict):
        raise BadRequest(422, "a seed with a resources_session_id needs task_data, an object.")
    return row


def typed_task_id(seed: Fields) -> object:
    named = seed.get("task_id")
    return named.get("task_id") if isinstance(named, dict) else None


def has_response(request: Fields) -> bool:
    return isinstance(request.get(PARAMS), dict) and isinstance(request.get("response"), dict)


def row_of(verify: Fields) -> Fields:
    return {name: value for name, value in verify.items() if name != "response"}


def prompt_texts(row: Fields) -> list[str]:
    params = row.get(PARAMS)
    messages = params.get("input") if isinstance(params, dict) else None
    texts = [messages] if isinstance(messages, str) else [text_in(each.get("content")) for each in objects_in(messages)]
    return [text for text in texts if text]


def last_reply(transcript: Fields) -> str:
    """The message that the model ended with. A remark before a call is none, so a cut-off rollout may have none."""
    for item in reversed(_items(transcript)):
        kind = item.get("type") or "message"
        if kind == "message" and (item.get("role") or "assistant") == "assistant":
            return text_in(item.get("content"))
        if kind != "reasoning":
            break
    return ""


def count_calls(transcript: Fields) -> int:
    return len(_calls(transcript))


def tool_outputs(transcript: Fields) -> list[str]:
    return [str(item["output"]) for item in _items(transcript) if "output" in item]


def _items(transcript: Fields) -> list[Fields]:
    return objects_in(transcript.get("output"))


def _calls(transcript: Fields) -> list[Fields]:
    return [item for item in _items(transcript) if item.get("type") == "function_call"]
