"""How long the event loop has lately been kept from its timers, as by environment code that blocks it."""

import asyncio

_INTERVAL = 0.02
_LOOKS = 50
_FADING = 0.7


class Lag:
    """Measured only for a while after `watch`, so that a quiet process sleeps."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._longest = 0.0
        self._looks_left = 0
        self._due = 0.0

    @property
    def seconds(self) -> float:
        return max(self._longest, self._loop.time() - self._due) if self._looks_left else 0.0

    def watch(self) -> None:
        if not self._looks_left:
            self._look_later()
        self._looks_left = _LOOKS

    def _look_later(self) -> None:
        self._due = self._loop.time() + _INTERVAL
        self._loop.call_later(_INTERVAL, self._look)

    def _look(self) -> None:
        self._longest = max(self._longest * _FADING, self._loop.time() - self._due)
        self._looks_left -= 1
        if self._looks_left:
            self._look_later()
