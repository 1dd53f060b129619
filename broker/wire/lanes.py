"""Which frames keep their order. Those of one lane never pass each other, and those of different lanes may.

An episode is a lane on a client's stream, and a slot is one on a worker's.
"""

from collections.abc import Hashable
from typing import Any, Protocol

from broker.wire import broker_pb2 as pb

Lane = Hashable
EVERY_LANE: Lane = None
"""A frame about the whole stream, such as a dismissal. It passes no frame, and none passes it."""


class Lanes(Protocol):
    """One end of one stream. It is shown each frame once, in either direction."""

    def arrived(self, frame: Any) -> None: ...
    def leaves(self, frame: Any) -> Lane: ...


class RequestLanes:
    def arrived(self, frame: pb.Reply) -> None:
        pass

    def leaves(self, frame: pb.Request) -> Lane:
        return frame.episode


class ReplyLanes:
    """A reply does not name its episode, so each request's is kept until it is answered or abandoned."""

    def __init__(self) -> None:
        self._episodes: dict[int, str] = {}

    def arrived(self, frame: pb.Request) -> None:
        self._episodes[frame.id] = frame.episode
        if frame.HasField("abandon"):
            self._episodes.pop(frame.abandon.request, None)

    def leaves(self, frame: pb.Reply) -> Lane:
        return self._episodes.pop(frame.id, "")


class SlotLanes:
    def arrived(self, frame: pb.Report | pb.Command) -> None:
        pass

    def leaves(self, frame: pb.Report | pb.Command) -> Lane:
        if frame.slot:
            return frame.slot
        # A worker that is leaving plays on, so its slots must not wait for each other.
        return "leave" if frame.WhichOneof("kind") == "leave" else EVERY_LANE
