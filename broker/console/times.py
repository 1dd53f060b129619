"""Spans and times, as people type them."""

import re
import time
from datetime import datetime

from broker.episodes import BrokerError

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds_in(text: str) -> float | None:
    """Of a span such as 10m."""
    span = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([smhd]?)", text.lower())
    return float(span[1]) * _UNITS[span[2]] if span else None


def time_in(text: str, name: str) -> float:
    """The Unix time of an age or a date, or 0 for no text. `name` is what the user knows it by."""
    age = seconds_in(text)
    if age is not None:
        return time.time() - age
    try:
        return datetime.fromisoformat(text).timestamp() if text else 0
    except (ValueError, OverflowError):
        raise BrokerError(f'{name} is "{text}". Give an age such as 10m, or a time such as 2026-01-31T09:00.') from None
