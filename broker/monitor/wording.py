"""Figures and other people's text as `status`, the page and the advice all write them."""

import time

from broker.console.text import printable

_LONGEST_TEXT = 240
_CUT = " ... "


def duration(seconds: float) -> str:
    """Each bound is where rounding would give 1000ms, 100.0s or 100.0m."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms" if seconds >= 0.0005 else "0"
    if seconds < 99.95:
        return f"{seconds:.1f}s"
    return f"{seconds / 60:.1f}m" if seconds < 5997 else f"{seconds / 3600:.1f}h"


def percent(part: float, whole: float) -> str:
    """Never rounds something to nothing, or nearly all to all."""
    share = 100 * part / whole if whole else 0
    if 0 < share < 1:
        return f"{share:.1f}%" if share >= 0.1 else "<0.1%"
    return f"{min(share, 99) if part < whole else share:.0f}%"


def age(seconds: float) -> str:
    """A duration in whole units, for the time since something happened."""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"


def ago(seconds: float) -> str:
    return f"{age(seconds)} ago"


def clock(at: float) -> str:
    """With its zone, since the page may be read in another."""
    return time.strftime("%H:%M:%S %Z", time.localtime(at))


def local_time(at: float) -> str:
    return f"{time.strftime('%Y-%m-%d', time.localtime(at))} {clock(at)}"


def excerpt(text: str) -> str:
    """One printable line of bounded length. The middle gives way, since a traceback ends with its cause."""
    line = printable(text)
    if len(line) <= _LONGEST_TEXT:
        return line
    kept = (_LONGEST_TEXT - len(_CUT)) // 2
    return line[:kept] + _CUT + line[-kept:]
