"""JSON bodies, read so that whatever we echo is something that Gym's parser accepts."""

import contextlib
from typing import Any, NamedTuple

import orjson
import simdjson

from broker.parsing import exact_json

ITEM_FIELDS = {"type", "role", "content", "call_id", "name", "arguments", "output"}
"""All that `transcript.py` reads of an item."""
_WORTH_SKIMMING = 32 * 1024
_MAX_FIELDS = 256
"""simdjson finds a field by walking its object."""
_KEPT_BYTES = 8 << 20
_parser = simdjson.Parser()
"""Keeps its buffers, since fresh memory costs more than the parsing. A rare huge body gets a parser of its own."""


class BadRequest(Exception):
    """A request that no trainer should have sent. The message says what to change."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class Body(NamedTuple):
    fields: dict[str, Any]
    json: bytes
    """The same object, as strict JSON."""


def read_object(body: bytes) -> Body:
    """No body at all is an empty object."""
    try:
        fields, body = exact_json.read_leniently(b"{}" if not body or body.isspace() else body)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise BadRequest(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise BadRequest(422, "the body must be a JSON object.")
    return Body(fields, body)


def read_verify(body: bytes) -> Body:
    """Builds no token ids and logprobs, so `fields["response"]` may hold only what `transcript.py` reads of it.

    simdjson checks all of the body at least as strictly as Gym's parser, so what it accepts can be echoed as it is.
    """
    if len(body) > _WORTH_SKIMMING and body.startswith(b"{"):
        # Odd values and odd shapes are left to the full reading, which mends or refuses them.
        with contextlib.suppress(ValueError, RuntimeError, LookupError, TypeError, AttributeError):
            return Body(_skim(body), body)
    return read_object(body)


def _skim(body: bytes) -> dict[str, Any]:
    parser = _parser if len(body) <= _KEPT_BYTES else simdjson.Parser()
    request: Any = parser.parse(body)
    items = request["response"]["output"]
    if len(request) > _MAX_FIELDS or not isinstance(items, simdjson.Array):
        raise ValueError("not the usual shape")
    fields = _picked(request, set(request) - {"response"})
    fields["response"] = {"output": [_picked(item, ITEM_FIELDS) for item in items]}
    return fields


def _picked(found: Any, names: set[str]) -> dict[str, Any]:
    return {name: _plain(found[name]) for name in found.keys() if name in names}  # noqa: SIM118


def _plain(value: Any) -> Any:
    if isinstance(value, simdjson.Object):
        return value.as_dict()
    return value.as_list() if isinstance(value, simdjson.Array) else value


def dumps(value: object, option: int | None = None) -> bytes:
    try:
        return orjson.dumps(value, option=option) if option else exact_json.dumps(value)
    except (orjson.JSONEncodeError, ValueError):
        raise _too_deep() from None


def _too_deep() -> BadRequest:
    return BadRequest(400, "the body is nested too deeply. Keep it within 250 levels.")
