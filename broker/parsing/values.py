"""Names and numbers as data libraries give them, read as what they mean.

NumPy has scalars of its own. A data frame turns 7 into 7.0 and "007" into 7, and fills a gap with NaN. Both a source's
tasks and a trainer's rows may have come that way, and they must still agree.
"""

import math
import re
from decimal import Decimal
from enum import Enum
from typing import Any

FIRST_INEXACT_FLOAT = 2**53
MAX_DIGITS = 17
"""Of a whole number, so that it fits the wire."""

_WHOLE = re.compile(rf"([+-]?\d{{1,{MAX_DIGITS}}})(\.0*)?")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?")
_PANDAS_GAPS = ("NAType", "NaTType")


def valid(text: str) -> str:
    """With "?" for each lone surrogate, which neither protobuf nor Gym's parser takes."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def native(value: Any) -> Any:
    """An array's or a tensor's contents as Python's own types. Any other value stays as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_missing(value: object) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or type(value).__name__ in _PANDAS_GAPS


def as_name(value: object) -> str | None:
    """An id or a split as text: "" if it is missing, and None if it has no text that every process would agree on."""
    value = native(value)
    if not isinstance(value, list | tuple):
        return _single_name(value)
    parts = [_single_name(native(part)) for part in value]
    names = [part for part in parts if part is not None]
    return "/".join(names) if len(names) == len(parts) else None


def _single_name(value: object) -> str | None:
    if isinstance(value, Enum):
        value = value.value if isinstance(value.value, str) else value.name
    if isinstance(value, str):
        return valid(str(value))
    if is_missing(value):
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer() and abs(value) < FIRST_INEXACT_FLOAT:
        return str(int(value))
    has_own_text = type(value).__str__ is not object.__str__  # as a UUID, a path, a date or a Decimal has
    if isinstance(value, int | float) or has_own_text:
        return valid(str(value))
    return None


def same_name(written: str, original: str) -> bool:
    """Whether `written` is `original`, or the number that a data frame makes of it."""
    if written == original:
        return True
    if not (_NUMBER.fullmatch(written) and _NUMBER.fullmatch(original)):
        return False
    if written.lstrip("+-").isdecimal():
        return Decimal(written) == Decimal(original)
    return float(written) == float(original)


def name_key(name: str) -> str | Decimal:
    """For a table of names, in which "7" finds "007". A number that a data frame has rounded finds nothing."""
    return Decimal(name) if _NUMBER.fullmatch(name) else name


def as_whole_number(value: object) -> int | None:
    """3 for 3, 3.0 or "3", and None for what is no whole number of at most `MAX_DIGITS` digits."""
    value = native(value)
    if isinstance(value, bool):
        return None
    if isinstance(value, int):
        return int(value) if abs(value) < 10**MAX_DIGITS else None
    found = _WHOLE.fullmatch((_single_name(value) or "").strip())
    return int(found[1]) if found else None


def as_finite(value: Any) -> float | None:
    """None for NaN, an infinity, and what is no number. Text is no number."""
    try:
        return None if isinstance(value, str | bytes) or not math.isfinite(value) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
