"""What the facade needs from Gym's rows and transcripts. Any field may be missing or of the wrong type.

A transcript is the `response` of a verify request: what the model said and called, and what the tools answered.
"""

import hashlib
import re
import zlib
from typing import Any
from urllib.parse import unquote

import orjson

from broker.episodes import tools_in
from gym_facade.bodies import BadRequest, dumps

PARAMS = "responses_create_params"
ITEM_FIELDS = {"type", "role", "content", "name", "output"}
"""All that is read here of an item in a transcript."""

_MAX_MARKS = 16
_MARK_LENGTH = 8
_UNMARKED = (PARAMS, "response", "agent_ref")
_LEADS_TO_CLOSE = re.compile(r"(^|/)close_session([?#]|$)")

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


def marks(row: Fields) -> bytes:
    """A model can post to /verify. It cannot repeat the row's fields outside the prompt, which it has never seen."""
    names = [name for name, value in row.items() if _is_marked(name, value)]
    names.sort(key=lambda name: name != "task_id")  # the hardest to guess is never left out
    return b"".join(_mark(name, row[name]) for name in names[:_MAX_MARKS])


def is_verify_of(request: Fields, seeded_marks: bytes) -> bool:
    if not (isinstance(request.get(PARAMS), dict) and isinstance(request.get("response"), dict)):
        return False
    found = {_mark(name, value) for name, value in request.items() if _is_marked(name, value)}
    starts = range(0, len(seeded_marks), _MARK_LENGTH)
    return all(seeded_marks[start : start + _MARK_LENGTH] in found for start in starts)


def last_reply(transcript: Fields) -> str:
    """The message that the model ended with. A remark before a call is none, so a cut-off rollout may have none."""
    for item in reversed(_items(transcript)):
        kind = item.get("type") or "message"
        if kind == "message" and (item.get("role") or "assistant") == "assistant":
            return _text(item.get("content"))
        if kind != "reasoning":
            break
    return ""


def count_calls(transcript: Fields) -> int:
    return len(_calls(transcript))


def called_close(transcript: Fields) -> bool:
    """Whether the model called a tool whose name, as a path, leads to /close_session."""
    paths = (unquote(str(call.get("name"))) for call in _calls(transcript))
    return any(_LEADS_TO_CLOSE.search(path) for path in paths)


def saw_a_verdict(transcript: Fields) -> bool:
    return any('"mask_sample":' in str(item.get("output")) for item in _items(transcript))


def _items(transcript: Fields) -> list[Fields]:
    return _objects(transcript.get("output"))


def _calls(transcript: Fields) -> list[Fields]:
    return [item for item in _items(transcript) if item.get("type") == "function_call"]


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in _objects(content) if isinstance(part.get("text"), str))


def _objects(value: object) -> list[Fields]:
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def _is_marked(name: str, value: object) -> bool:
    return value is not None and name not in _UNMARKED and not name.startswith("_")


def _mark(name: str, value: object) -> bytes:
    return b"%08x" % zlib.crc32(dumps([name, value], orjson.OPT_SORT_KEYS))
