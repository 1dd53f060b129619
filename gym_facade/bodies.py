"""JSON bodies, read so that whatever we echo is something that Gym's parser accepts."""

import json
import math
from typing import Any, NamedTuple

import orjson

from broker import exact_json

_LONGEST_NUMBER = 300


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
    """NaN, infinities and numbers too large for a double become null, and lone surrogates become "?"."""
    try:
        try:
            fields = orjson.loads(body)
        except orjson.JSONDecodeError:
            body = _mended(body)
            fields = orjson.loads(body)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise BadRequest(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise BadRequest(422, "the body must be a JSON object.")
    return Body(fields, body)


def dumps(value: object, option: int | None = None) -> bytes:
    try:
        return orjson.dumps(value, option=option) if option else exact_json.dumps(value)
    except (orjson.JSONEncodeError, ValueError):
        raise _too_deep() from None


def _mended(body: bytes) -> bytes:
    """What Python's lenient parser reads, written as strict JSON. No body at all is an empty object."""
    value = json.loads(body.strip() or b"{}", parse_constant=lambda _: None, parse_int=_int, parse_float=_float)
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def _too_deep() -> BadRequest:
    return BadRequest(400, "the body is nested too deeply. Keep it within 250 levels.")


def _int(digits: str) -> int | None:
    return int(digits) if len(digits) <= _LONGEST_NUMBER else None


def _float(digits: str) -> float | None:
    value = float(digits)
    return value if math.isfinite(value) else None
