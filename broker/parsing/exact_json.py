"""Strict JSON that keeps integers whole. orjson alone reads one past 64 bits as a float, and refuses to write it."""

import json
import math
import re
from collections.abc import Mapping, Set
from typing import Any

import orjson

from broker.parsing.values import as_finite, as_name, is_missing, native, valid

_SAFE_DIGITS = 18
_LONGEST_NUMBER = 300
_BEFORE_A_NUMBER = b"[,:-\t\r\n"
_SHAPES = bytes.maketrans(b"123456789" + _BEFORE_A_NUMBER, b"0" * 9 + b" " * len(_BEFORE_A_NUMBER))
_LONG_INTEGER = b" " + b"0" * (_SAFE_DIGITS + 1)
"""Its shape. A long fraction, as in any list of logprobs, has another."""
_EXCESS_DIGITS = re.compile(rb"(\d{%d})\d+" % _SAFE_DIGITS)


def loads(text: bytes) -> Any:
    """Raises `ValueError`."""
    shape = text.translate(_SHAPES)
    if _LONG_INTEGER not in shape and not shape.startswith(_LONG_INTEGER[1:]):
        return orjson.loads(text)
    orjson.loads(_EXCESS_DIGITS.sub(rb"\1", text))  # refuses NaN and lone surrogates, which `json` lets through
    try:
        return json.loads(text, parse_float=_finite_float)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_leniently(text: bytes) -> tuple[Any, bytes]:
    """A trainer's row or request: its value as Gym's parser reads it, and its text as strict JSON.

    NaN, infinities and numbers too large for a double become null, and lone surrogates become "?".
    Raises `ValueError` or `RecursionError`.
    """
    try:
        return orjson.loads(text), text
    except orjson.JSONDecodeError:
        value = json.loads(
            text.strip(), parse_constant=lambda _: None, parse_int=_int_or_none, parse_float=_float_or_none
        )
        strict = json.dumps(value, ensure_ascii=False).encode(errors="replace")
        return orjson.loads(strict), strict


def dumps(value: object) -> bytes:
    """Also writes arrays, sets, decimals, paths, and keys that are not text. Raises `ValueError`."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        pass
    try:
        return orjson.dumps(_plain(value))
    except (orjson.JSONEncodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _finite_float(digits: str) -> float:
    number = float(digits)
    if not math.isfinite(number):
        raise ValueError("a number is too large for a float")
    return number


def _int_or_none(digits: str) -> int | None:
    return int(digits) if len(digits) <= _LONGEST_NUMBER else None


def _float_or_none(digits: str) -> float | None:
    number = float(digits)
    return number if math.isfinite(number) else None


def _plain(value: object) -> object:
    value = native(value)
    if is_missing(value):
        return None
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return orjson.Fragment(b"%d" % value)
    if isinstance(value, str):
        return valid(value)
    if isinstance(value, Mapping):
        return {as_name(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Set):
        return [_plain(each) for each in sorted(value, key=str)]
    if hasattr(value, "__float__"):
        return as_finite(value)
    return as_name(value) or value
