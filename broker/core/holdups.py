"""What has held a bundle's queue back of late. It outlasts the queue, so that a finished step can be explained."""

import math

from broker.monitor.advice import NOTICEABLE, Holdup
from broker.monitor.trouble import LATELY

_FADING = 10.0
"""Seconds with a queue over which its causes are weighed."""
_NEGLIGIBLE = 0.001


class Holdups:
    def __init__(self) -> None:
        self._seconds: dict[Holdup, float] = {}
        self._noted_at = -math.inf

    def note(self, holdup: Holdup, elapsed: float, now: float) -> None:
        earlier = self._seconds if now - self._noted_at < LATELY else {}
        fading = 1 + elapsed / _FADING
        self._seconds = {each: seconds / fading for each, seconds in earlier.items() if seconds > _NEGLIGIBLE}
        self._seconds[holdup] = self._seconds.get(holdup, 0) + elapsed
        self._noted_at = now

    def longest_first(self, now: float) -> list[Holdup]:
        if now - self._noted_at >= LATELY:
            return []
        noticeable = [holdup for holdup, seconds in self._seconds.items() if seconds >= NOTICEABLE]
        return sorted(noticeable, key=self._seconds.__getitem__, reverse=True)
