"""Which try at which rollout a row is, as NeMo RL stamps it on the rows that it may retry.

A retry ends the earlier try's episode, so taking two rollouts for one would mask a healthy rollout. A stamp that cannot
be read exactly therefore gives no attempt, which costs only a slot until the idle timeout.
"""

import hashlib
from collections.abc import Mapping

import orjson

from broker.episodes import MAX_NAME_LENGTH, Attempt
from broker.values import FIRST_INEXACT_FLOAT

_COUNTS = range(2**64)
"""What the wire carries."""
_MAX_DIGITS = len(str(_COUNTS.stop))


def read_attempt(row: Mapping[str, object]) -> Attempt | None:
    group = _group(row.get("_ng_group_id"))
    if group is None:
        return None
    sibling = _count(row.get("_ng_rollout_index"))
    stamped = row.get("_ng_group_attempt")
    number = 0 if stamped is None else _count(stamped)
    if sibling is None or number is None:
        return None
    return Attempt(group, sibling, number)


def _group(value: object) -> str | None:
    """The id as JSON, so that 7 and "7" stay two groups. A long one is hashed."""
    if isinstance(value, str):
        # A "?" may stand for any lone surrogate: see `bodies.read_object`.
        exact: str | int | None = value if value.strip() and "?" not in value else None
    else:
        exact = _integer(value)
    if exact is None:
        return None
    text = orjson.dumps(exact)
    if len(text) > MAX_NAME_LENGTH:
        return f"sha256:{hashlib.sha256(text).hexdigest()}"
    return text.decode()


def _count(value: object) -> int | None:
    if isinstance(value, str) and value.isdecimal() and len(value) <= _MAX_DIGITS:
        value = int(value)
    number = _integer(value)
    return number if number is not None and number in _COUNTS else None


def _integer(value: object) -> int | None:
    """A data frame turns 3 into 3.0. So does the parser with an integer past 64 bits, and its last digits are lost."""
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < FIRST_INEXACT_FLOAT:
        return int(value)
    return None
