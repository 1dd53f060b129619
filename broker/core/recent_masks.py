"""The rate of masks of late, which a total from the broker's start hides. A scored episode costs it nothing.

There are two rates, since either alone misleads. That of the last 100 episodes shows a fault as soon as it begins, but
a busy broker plays 100 in a moment. That of the last five minutes still shows a fault that has just passed.
"""

from collections import deque
from typing import NamedTuple

from broker.monitor.trouble import LATELY
from broker.wire import broker_pb2 as pb

_LAST_EPISODES = 100
_MARK_INTERVAL = 5.0


class _Mark(NamedTuple):
    """The totals just before a mask."""

    at: float
    ended: int
    masked: int


class RecentMasks:
    """Each method is told how many episodes have been scored so far."""

    def __init__(self) -> None:
        self._masked = 0
        self._places: deque[int] = deque(maxlen=_LAST_EPISODES)
        """How many episodes had ended before each of the last masks."""
        self._marks: deque[_Mark] = deque(maxlen=int(LATELY / _MARK_INTERVAL) + 1)

    def add(self, scored: int, now: float) -> None:
        ended = scored + self._masked
        if not self._marks or now - self._marks[-1].at >= _MARK_INTERVAL:
            self._marks.append(_Mark(now, ended, self._masked))
        self._places.append(ended)
        self._masked += 1

    def of_last_episodes(self, scored: int) -> pb.MaskRate:
        ended = scored + self._masked
        masked = sum(place >= ended - _LAST_EPISODES for place in self._places)
        return pb.MaskRate(ended=min(ended, _LAST_EPISODES), masked=masked)

    def of_last_minutes(self, scored: int, now: float) -> pb.MaskRate | None:
        first = next((mark for mark in self._marks if now - mark.at < LATELY), None)
        if first is None:
            return None
        ended = scored + self._masked - first.ended
        return pb.MaskRate(ended=ended, masked=self._masked - first.masked, first_ago=now - first.at)
