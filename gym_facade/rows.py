"""What the facade needs from Gym's rows and transcripts. Any field may be missing or of the wrong type."""

import hashlib
import re
import zlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import orjson

from gym_facade.bodies import Refused, dumps

PARAMS = "responses_create_params"
ITEM_FIELDS = {"type", "role", "content", "name", "output"}
"""All that is read here of an item in a response."""

_MAX_MARKS = 16
_MARK = 8
_UNMARKED = (PARAMS, "response", "agent_ref")

Fields = dict[str, Any]


def tools_shown(row: Fields) -> list[str] | None:
    if not isinstance(params := row.get(PARAMS), dict):
        return None
    return [tool["name"] for tool in _objects(params.get("tools")) if isinstance(tool.get("name"), str)]


def typed_key(request: Fields, *scope: str) -> str | None:
    """The episode that a typed seed or close names, the same through any facade."""
    if (session := request.get("resources_session_id")) is None:
        return None
    episode = request.get("episode_id")
    if not (isinstance(session, str) and session and isinstance(episode, dict)):
        raise Refused(422, "a resources_session_id is a string, and comes with an episode_id {rollout_id, attempt}.")
    key = dumps([*scope, session, episode.get("rollout_id"), episode.get("attempt", 0)])
    return hashlib.sha256(key).hexdigest()[:32]


def marks(row: Fields) -> bytes:
    """A model can post to /verify. It cannot repeat the row's fields outside the prompt, which it has never seen."""
    names = [name for name in sorted(row, key=lambda name: name != "task_id") if _is_marked(name, row[name])]
    return b"".join(_mark(name, row[name]) for name in names[:_MAX_MARKS])


def is_verify_of(request: Fields, seeded: bytes) -> bool:
    if not (isinstance(request.get(PARAMS), dict) and isinstance(request.get("response"), dict)):
        return False
    found = {_mark(name, value) for name, value in request.items() if _is_marked(name, value)}
    return all(seeded[start : start + _MARK] in found for start in range(0, len(seeded), _MARK))


def last_reply(response: Fields) -> str:
    for item in reversed(list(_objects(response.get("output")))):
        if item.get("type", "message") == "message" and item.get("role", "assistant") == "assistant":
            content = item.get("content")
            parts = [content] if isinstance(content, str) else [part.get("text") for part in _objects(content)]
            return "".join(part for part in parts if isinstance(part, str))
    return ""


def count_calls(response: Fields) -> int | None:
    """How many tools the model called, or None if there is no transcript to go by."""
    if not isinstance(output := response.get("output"), list):
        return None
    return sum(item.get("type") == "function_call" for item in _objects(output))


def called_close(response: Fields) -> bool:
    """Whether the model called a tool whose name, as a path, leads to /close_session."""
    names = (str(item.get("name")) for item in _objects(response.get("output")) if item.get("type") == "function_call")
    return any(re.search(r"(^|/)close_session([?#]|$)", unquote(name)) for name in names)


def saw_a_verdict(response: Fields) -> bool:
    return any('"mask_sample":' in str(item.get("output")) for item in _objects(response.get("output")))


def _objects(value: object) -> Iterator[Fields]:
    return (item for item in (value if isinstance(value, list) else ()) if isinstance(item, dict))


def _is_marked(name: str, value: object) -> bool:
    return value is not None and name not in _UNMARKED and not name.startswith("_")


def _mark(name: str, value: object) -> bytes:
    return b"%08x" % zlib.crc32(dumps([name, value], orjson.OPT_SORT_KEYS))
