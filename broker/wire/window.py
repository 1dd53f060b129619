"""How many bytes of pieces may be on their way: what the link carries in a round trip and a fifth of a second.

Whatever gRPC and the kernel have taken is ahead of the next small frame, and they would take megabytes. So some
batches carry a mark, for which the peer sends a receipt. Say 500 KB were on their way when a mark left, and its receipt
takes 0.5 s: the link carries 1 MB/s. If the mark spent 0.4 s of that behind our own bytes, the window becomes 300 KB.

Only the wait on the way there counts. A receipt may wait behind the peer's pieces, and sending less would not help.
"""

import math
from collections import deque
from typing import NamedTuple

from broker.episodes import MIB
from broker.wire import broker_pb2 as pb

_QUEUE_SECONDS = 0.2
_TURNS_PER_TRIP = 8
"""Of the peer's event loop. A busy loop delays a mark as a slow link does, but a smaller window would not help."""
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
        self._empty_way_there = math.inf
        self._used_at = 0.0
        self._batch_share = 0.5
        """Of the window: what crosses in half of the time allowed for queueing, or a batch would be a queue itself."""

    @property
    def is_open(self) -> bool:
        return not self._unanswered or self._sent - self._received < self.size

    def batch_bytes(self, now: float) -> int:
        """How much the next batch may carry."""
        if not self._unanswered and now - self._used_at > _FORGET_AFTER:
            self.size = min(self.size, _FIRST_BYTES)
            self._marked = self._sent
            self._received = self._sent
        return min(max(_MIN_BYTES // 2, int(self.size * self._batch_share)), _MAX_BATCH_BYTES)

    def sent(self, size: int, now: float) -> bool:
        """Returns whether the batch should be marked. Not all are, since a receipt may take a batch of its own."""
        self._sent += size
        self._used_at = now
        return self._sent - self._marked >= self.size * self._batch_share / 2

    def mark(self, now: float, *, is_pressed: bool = False) -> int:
        """`is_pressed` says that more waits to be sent. Only then has the window a reason to grow."""
        self.marks += 1
        self._marked = self._sent
        self._unanswered.append(_Mark(self.marks, now, self._sent, self._sent - self._received, is_pressed))
        return self.marks

    def received(self, receipt: pb.Flow, now: float) -> None:
        while self._unanswered and self._unanswered[0].number <= receipt.receipt:
            mark = self._unanswered.popleft()
            self._received = mark.sent
            self._used_at = now
            if mark.number == receipt.receipt and math.isfinite(receipt.arrived_at + receipt.lag):
                self._resize(mark, receipt, now - mark.at)

    def _resize(self, mark: _Mark, receipt: pb.Flow, took: float) -> None:
        queued = self._time_queued(receipt.arrived_at - mark.at, took)
        may_queue = _QUEUE_SECONDS + _TURNS_PER_TRIP * max(0.0, receipt.lag)
        allowed = took - queued + may_queue
        self._batch_share = may_queue / allowed / 2
        growth = allowed / took if took * _GROWTH > allowed else _GROWTH
        fitting = int(mark.on_their_way * growth)
        if growth < 1:
            self.size = max(_MIN_BYTES, min(self.size, fitting))
        elif mark.is_pressed:
            self.size = min(_MAX_BYTES, max(self.size, fitting))

    def _time_queued(self, way_there: float, took: float) -> float:
        """`way_there` is between two clocks, so it is compared with its least value, which follows their drift."""
        self._round_trip = min(self._round_trip, took)
        queued = min(max(0.0, way_there - self._empty_way_there), took - self._round_trip)
        self._empty_way_there = way_there - queued
        return queued
