"""Reads a large verify request without building its token ids and logprobs, which is most of the cost of parsing it.

simdjson checks all of the body at least as strictly as Gym's parser, so what it accepts can be echoed as it is.
"""

import contextlib
from typing import Any

import simdjson

from gym_facade.bodies import Body, read_object
from gym_facade.rows import ITEM_FIELDS

_WORTH_SKIMMING = 32 * 1024
_MAX_FIELDS = 256
"""simdjson finds a field by walking its object."""
_KEPT_BYTES = 8 << 20
_parser = simdjson.Parser()
"""Keeps its buffers, since fresh memory costs more than the parsing. A rare huge body gets a parser of its own."""


def read_verify(body: bytes) -> Body:
    """`fields["response"]` may hold only what `rows` reads of it."""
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
