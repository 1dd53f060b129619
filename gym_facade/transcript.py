"""Reads a verify's `response`: what the model called, and what the tools answered.

Any field may be missing or of the wrong type. What the calls mean for the reward is the broker's to decide.
"""

import zlib
from collections import defaultdict, deque
from functools import partial
from urllib.parse import unquote

from yarl import URL

from broker.client.episode import Transcript
from broker.episodes import WrittenCall
from broker.rows.messages import objects_in, text_in
from broker.rows.row import Fields
from gym_facade.bodies import dumps, read_verify
from gym_facade.posts import ROLLOUT_PREFIX


def tool_outputs(response: Fields) -> list[str]:
    return [str(item["output"]) for item in _items(response) if "output" in item]


def transcript_of(response: Fields, request: bytes) -> Transcript | None:
    """Keeps only the request's bytes, since the broker seldom asks for the calls."""
    items = _items(response)
    if not items:
        return None
    calls = [(item.get("name"), item.get("arguments")) for item in items if item.get("type") == "function_call"]
    return Transcript(zlib.crc32(dumps(calls)), partial(_calls_in_request, request))


def read_calls(response: Fields) -> list[WrittenCall]:
    """In the order of their outputs. Those that have none come last."""
    unanswered: dict[str, deque[Fields]] = defaultdict(deque)
    calls = []
    for item in _items(response):
        same_id = unanswered[str(item.get("call_id"))]
        if item.get("type") == "function_call":
            same_id.append(item)
        elif item.get("type") == "function_call_output" and same_id:
            calls.append(_written(same_id.popleft(), text_in(item.get("output"))))
    return calls + [_written(call, None) for same_id in unanswered.values() for call in same_id]


def has_stray_output(response: Fields, calls: list[WrittenCall]) -> bool:
    """Whether an output answers none of its calls."""
    return sum(call.output is not None for call in calls) < len(tool_outputs(response))


def _calls_in_request(request: bytes) -> list[WrittenCall]:
    return read_calls(read_verify(request).fields["response"])


def _written(call: Fields, output: str | None) -> WrittenCall:
    arguments = call.get("arguments")
    encoded = arguments.encode() if isinstance(arguments, str) else dumps(arguments)
    return WrittenCall(_tool_posted_to(str(call.get("name"))), encoded, output)


def _tool_posted_to(name: str) -> str:
    """The name went into a URL unescaped, which drops a query and resolves dots."""
    if name.isidentifier():
        return name
    path = URL(f"http://facade/{name}").raw_path
    if prefix := ROLLOUT_PREFIX.match(path):
        path = path[prefix.end() :]
    return unquote(path[1:])


def _items(response: Fields) -> list[Fields]:
    return objects_in(response.get("output"))
