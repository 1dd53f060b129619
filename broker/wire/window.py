"""How many bytes of pieces may be on their way: what the link carries in a round trip and a fifth of a second.

Whatever gRPC and the kernel have taken is ahead of the next small frame, and they would take megabytes. So some
batches carry a mark, for which the peer sends a receipt. Say 400 KB were on their way when a mark left, and its receipt
takes 0.4 s on a link whose round trip is next to nothing. The link carries 1 MB/s, and the window becomes 200 KB.
"""

import math
from collections import deque
from typing import NamedTuple

from broker.episodes import MIB

_QUEUE_SECONDS = 0.2
_TURNS_PER_TRIP = 8
"""Of the two event loops. A busy loop delays a receipt as a slow link does, but a smaller window would not help."""
_FORGET_AFTER = 1.0
"""Seconds of rest, after which the link may be another."""
_GROWTH = 4
_MIN_BYTES = 4 * 1024
_FIRST_BYTES = 32 * 1024
_MAX_BYTES = 8 * MIB
_MAX_BATCH_BYTES = MIB // 2


class _Mark(NamedTuple):
    number: int
    at: float
    sent: int
    on_their_way: int
    is_pressed: bool


class Window:
    def __init__(self) -> None:
        self.size = _FIRST_BYTES
        self.marks = 0
        self._sent = 0
        self._marked = 0
        self._received = 0
        self._unanswered: deque[_Mark] = deque()
        self._round_trip = math.inf
        self._used_at = 0.0

    @property
    def is_open(self) -> bool:
        return not self._unanswered or self._sent - self._received < self.size

    def batch_bytes(self, now: float) -> int:
        """How much the next batch may carry."""
        if not self._unanswered and now - self._used_at > _FORGET_AFTER:
            self.size = min(self.size, _FIRST_BYTES)
            self._marked = self._sent
            self._received = self._sent
        return min(self.size // 2, _MAX_BATCH_BYTES)

    def sent(self, size: int, now: float) -> bool:
        """Returns whether the batch should be marked. Not all are, since a receipt may take a batch of its own."""
        self._sent += size
        self._used_at = now
        return self._sent - self._marked >= self.size // 4

    def mark(self, now: float, *, is_pressed: bool = False) -> int:
        """`is_pressed` says that more waits to be sent. Only then has the window a reason to grow."""
        self.marks += 1
        self._marked = self._sent
        self._unanswered.append(_Mark(self.marks, now, self._sent, self._sent - self._received, is_pressed))
        return self.marks

    def received(self, receipt: int, lag: float, now: float) -> None:
        """`lag` is how long a turn of our event loop and one of the peer's have lately taken."""
        while self._unanswered and self._unanswered[0].number <= receipt:
            mark = self._unanswered.popleft()
            self._received = mark.sent
            self._used_at = now
            self._resize(mark, now - mark.at, lag)

    def _resize(self, mark: _Mark, took: float, lag: float) -> None:
        self._round_trip = min(self._round_trip, took)
        allowed = self._round_trip + _QUEUE_SECONDS + _TURNS_PER_TRIP * max(0.0, lag)
        if took > allowed:
            fitting = int(mark.on_their_way * allowed / took)
            self.size = max(_MIN_BYTES, min(self.size, fitting))
        elif mark.is_pressed:
            growth = allowed / took if took * _GROWTH > allowed else _GROWTH
            self.size = min(_MAX_BYTES, max(self.size, int(mark.on_their_way * growth)))
