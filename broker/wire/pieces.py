"""A large frame cut into pieces at one end of a stream, and put together at the other."""

from collections.abc import Iterable, Iterator

from google.protobuf.message import DecodeError

from broker.wire import broker_pb2 as pb

_TRACKS = 16


def pieces_of(frame: bytes, size: int) -> Iterator[pb.Piece]:
    for start in range(0, len(frame), size):
        end = start + size
        yield pb.Piece(data=frame[start:end], last=end >= len(frame))


class Assembly:
    """Frames that have partly arrived, one on each track. Together they may take twice `max_frame_bytes`."""

    def __init__(self, max_frame_bytes: int) -> None:
        self._max_frame_bytes = max_frame_bytes
        self._tracks: dict[int, bytearray] = {}

    def add(self, pieces: Iterable[pb.Piece]) -> Iterator[bytes]:
        """Yields the frames that are now whole. Raises `DecodeError` past a limit."""
        for piece in pieces:
            frame = self._tracks.setdefault(piece.track, bytearray())
            frame += piece.data
            held = sum(map(len, self._tracks.values()))
            if piece.track >= _TRACKS or len(frame) > self._max_frame_bytes or held > 2 * self._max_frame_bytes:
                raise DecodeError("the peer's pieces are past the limit on a frame")
            if piece.last:
                yield bytes(self._tracks.pop(piece.track))
