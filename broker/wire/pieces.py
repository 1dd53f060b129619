"""Frames cut into pieces at one end of a stream, and put together at the other.

Frames of about the same size share a track, which carries one at a time, and the tracks take turns. So a frame waits
only for its own lane and for frames at most four times as large, no size is starved, and the receiver holds at most
one unfinished frame for each track.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from broker.wire import broker_pb2 as pb
from broker.wire.lanes import EVERY_LANE, Lane

_TRACKS = 16


@dataclass(slots=True)
class _Leaving:
    lane: Lane
    data: bytes
    sent: int = 0


class Backlog:
    """Serialized frames that have yet to leave."""

    def __init__(self) -> None:
        self.lanes: dict[Lane, deque[bytes]] = {}
        """Each lane that has a frame on a track, with the frames behind that one. Empty when the backlog is."""
        self._tracks: dict[int, deque[_Leaving]] = {}
        """In the order of their turns."""
        self._barred: deque[tuple[Lane, bytes]] = deque()
        """A frame of every lane that waits for those before it, and all that came after one."""

    def holds_up(self, lane: Lane) -> bool:
        """Whether a frame of this lane would have to wait, however small."""
        return lane in self.lanes or bool(self._barred) or self._is_barred(lane)

    def add(self, lane: Lane, data: bytes) -> None:
        if self._barred or self._is_barred(lane):
            self._barred.append((lane, data))
        else:
            self._enter(lane, data)

    def fill(self, flow: pb.Flow, limit: int) -> int:
        """Moves at most `limit` bytes into `flow`, and returns how many."""
        room = limit
        while room and self._tracks:
            room -= self._take_turn(flow, room)
        return limit - room

    def _take_turn(self, flow: pb.Flow, limit: int) -> int:
        number = next(iter(self._tracks))
        track = self._tracks[number]
        room = limit
        while room and track:
            frame = track[0]
            data = frame.data[frame.sent : frame.sent + room]
            frame.sent += len(data)
            room -= len(data)
            is_last = frame.sent == len(frame.data)
            flow.pieces.add(track=number, data=data, last=is_last)
            if is_last:
                track.popleft()
                self._move_up(frame.lane)
        del self._tracks[number]
        if track:
            self._tracks[number] = track
        return limit - room

    def _is_barred(self, lane: Lane) -> bool:
        return bool(self.lanes) if lane is EVERY_LANE else EVERY_LANE in self.lanes

    def _enter(self, lane: Lane, data: bytes) -> None:
        if lane in self.lanes:
            self.lanes[lane].append(data)
        else:
            self.lanes[lane] = deque()
            self._put_on_track(lane, data)

    def _put_on_track(self, lane: Lane, data: bytes) -> None:
        number = len(data).bit_length() // 2
        if number not in self._tracks:
            self._tracks[number] = deque()
        self._tracks[number].append(_Leaving(lane, data))

    def _move_up(self, lane: Lane) -> None:
        """The lane's first frame has left."""
        if self.lanes[lane]:
            self._put_on_track(lane, self.lanes[lane].popleft())
            return
        del self.lanes[lane]
        while self._barred and not self._is_barred(self._barred[0][0]):
            self._enter(*self._barred.popleft())


class Assembly:
    """Frames that have partly arrived. Together they may take twice `max_frame_bytes`, which a `Backlog` keeps to."""

    def __init__(self, max_frame_bytes: int) -> None:
        self._max_frame_bytes = max_frame_bytes
        self._tracks: dict[int, bytearray] = {}

    def add(self, pieces: Iterable[pb.Piece]) -> list[bytes]:
        """Returns the frames that are now whole. Raises `DecodeError` past a limit."""
        whole: list[bytes] = []
        for piece in pieces:
            if piece.last and piece.track not in self._tracks:
                whole.append(piece.data)
                continue
            self._append(piece)
            if piece.last:
                whole.append(bytes(self._tracks.pop(piece.track)))
        return whole

    def _append(self, piece: pb.Piece) -> None:
        frame = self._tracks.setdefault(piece.track, bytearray())
        frame += piece.data
        held = sum(map(len, self._tracks.values()))
        if piece.track >= _TRACKS or len(frame) > self._max_frame_bytes or held > 2 * self._max_frame_bytes:
            raise DecodeError("the peer's pieces are past the limit on a frame")
