"""One end of a multiplexed stream.

A single writer sends whatever is ready at once, so batches grow by themselves under load. The reader never stops
reading. Heartbeats come from the event loop, so they find a frozen process as well as a dead link.

A small frame goes into the next batch. A larger one waits in the `Backlog`, and leaves in pieces as the `Window`
allows. So on a slow link the peer keeps hearing from us, and small frames of other lanes pass it. A peer that knows
nothing of pieces is sent every frame whole and in order. Its first batch tells which it is, and until then only the
frame that opens the stream leaves.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from broker.episodes import MAX_BODY_BYTES, MIB
from broker.wire import broker_pb2 as pb
from broker.wire.lag import Lag
from broker.wire.lanes import Lane, Lanes, ReplyLanes, RequestLanes, SlotLanes
from broker.wire.pieces import Assembly, Backlog
from broker.wire.window import Window

MAX_MESSAGE_BYTES = MAX_BODY_BYTES + 16 * MIB
MAX_HEARTBEAT = 2.0
PATIENCE = 5
"""Heartbeats that a peer may miss, unless it is known to block."""

_SMALL_BYTES = 16 * 1024
"""Ordinary outputs are spared the cost of pieces and receipts."""
_TINY_BYTES = 1024
"""Only these go ahead of a backlog, which a crowd of ordinary outputs could otherwise starve."""
_MIN_BATCH_BYTES = 64 * 1024
_MAX_BATCH_BYTES = MIB
"""Of whole frames. The peer hears nothing until a batch has crossed, so batches grow only as the window does."""

Frame = TypeVar("Frame", bound=Message)
Pause = Callable[[int], float]
"""Seconds to wait after a batch of so many frames, so that the next is larger."""


class Break(NamedTuple):
    """Why a stream or a call ended, with gRPC's status when it gave one."""

    reason: str
    code: grpc.StatusCode | None = None


class _End(NamedTuple):
    incoming: type[Message]
    lanes: type[Lanes]


_ENDS: dict[Callable[[], Any], _End] = {
    pb.PlayRequest: _End(pb.Reply, RequestLanes),
    pb.PlayResponse: _End(pb.Request, ReplyLanes),
    pb.WorkRequest: _End(pb.Command, SlotLanes),
    pb.WorkResponse: _End(pb.Report, SlotLanes),
}
"""By the kind of batch that it sends."""


class Duplex(Protocol):
    """A client's call or a server's context."""

    def read(self) -> Awaitable[Any]: ...
    def write(self, message: Any, /) -> Awaitable[None]: ...


def heartbeat_for(timeout: float) -> float:
    """Seconds between heartbeats, such that a silent peer is noticed well within `timeout`."""
    return min(MAX_HEARTBEAT, timeout / (2 * PATIENCE))


class Stream(Generic[Frame]):
    def __init__(self, duplex: Duplex, batch: Callable[[], Any], heartbeat: float, pause: Pause | None = None) -> None:
        self.heartbeat = heartbeat
        self.patience = PATIENCE
        self.missed = 0
        """Heartbeats since the peer was heard. Counted, not timed, so that our own pause is not held against it."""
        self._duplex = duplex
        self._batch = batch
        self._incoming = _ENDS[batch].incoming
        self._lanes = _ENDS[batch].lanes()
        self._pause = pause
        self._unsent: deque[Any] = deque()
        self._room = 0
        """Bytes that the last unsent batch may still take."""
        self._has_opened = False
        self._early: list[Frame] | None = []
        """Frames that wait for the peer's first batch. None once it has come."""
        self._peer_takes_pieces = False
        self._backlog = Backlog()
        self._window = Window()
        self._assembly = Assembly(MAX_MESSAGE_BYTES)
        self._lag = Lag()
        self._receipt: pb.Flow | None = None
        """For the peer's last mark, until it is sent."""
        self._spoke = False
        self._finishing = False
        self._wake = asyncio.Event()
        self._drained = asyncio.Event()
        self._broken: asyncio.Future[Break] = asyncio.get_running_loop().create_future()
        self._sleep: asyncio.Timeout | None = None

    def send(self, frame: Frame, size: int = 0) -> None:
        """Queues a frame whose bulk is about `size` bytes. On a broken stream it is dropped."""
        if self._broken.done():
            return
        if self._early is not None and self._has_opened:
            self._early.append(frame)
            return
        self._has_opened = True
        if size <= _SMALL_BYTES:
            size = frame.ByteSize()  # a caller may not know of a long reason or list of names
        lane = self._lanes.leaves(frame)
        if (size > _SMALL_BYTES or self._backlog.lanes) and self._joins_backlog(lane, size):
            self._backlog.add(lane, frame.SerializeToString())
            self._wake.set()
        else:
            self._add_whole(frame, size)

    async def drain(self) -> bool:
        """Waits until no large frame is left to leave. Returns whether the stream is still up."""
        while self._backlog.lanes and not self._broken.done():
            self._drained.clear()
            await self._drained.wait()
        return not self._broken.done()

    def set_heartbeat(self, heartbeat: float, patience: int = PATIENCE) -> None:
        self.heartbeat = heartbeat
        self.patience = patience
        if self._sleep is not None and not self._sleep.expired():
            self._sleep.reschedule(0)

    def finish(self) -> None:
        """Ends the stream once what is queued has been written."""
        self._finishing = True
        self._wake.set()

    def cut(self, reason: str, code: grpc.StatusCode | None = None) -> None:
        if not self._broken.done():
            self._broken.set_result(Break(reason, code))
            self._drained.set()

    async def run(self, receive: Callable[[Any], None]) -> Break:
        """Hands each incoming frame to `receive`, until the stream breaks."""
        try:
            async with asyncio.TaskGroup() as group:
                loops = (self._read(receive), self._write(), self._beat())
                tasks = [group.create_task(loop) for loop in loops]
                broken = await self._broken
                for task in tasks:
                    task.cancel()
        finally:
            self.cut("the stream was closed")
            self._unsent.clear()
            self._backlog = Backlog()
            self._assembly = Assembly(MAX_MESSAGE_BYTES)
        return broken

    def _joins_backlog(self, lane: Lane, size: int) -> bool:
        return self._peer_takes_pieces and (size > _TINY_BYTES or self._backlog.holds_up(lane))

    def _add_whole(self, frame: Frame, size: int) -> None:
        if not self._unsent or size > self._room:
            self._open_batch()
        self._room -= size
        self._unsent[-1].frames.append(frame)

    def _open_batch(self) -> None:
        self._unsent.append(self._batch())
        self._room = _MAX_BATCH_BYTES
        if self._peer_takes_pieces and self._window.size < _MAX_BATCH_BYTES:
            self._room = max(_MIN_BATCH_BYTES, self._window.size)
        self._wake.set()

    async def _read(self, receive: Callable[[Any], None]) -> None:
        while True:
            try:
                batch = await self._duplex.read()
            except grpc.aio.AioRpcError as error:
                self.cut(error.details() or error.code().name, error.code())
                return
            except (DecodeError, grpc.aio.BaseError) as error:
                self.cut(str(error))
                return
            except asyncio.CancelledError:
                self.cut("the stream was cancelled")  # gRPC reports a cancelled call as if this task had been
                raise
            if batch is grpc.aio.EOF or batch is None:
                self.cut("the peer closed the stream")
                return
            self.missed = 0
            if self._early is not None:
                self._meet_peer(self._early, takes_pieces=batch.HasField("flow"))
            self._deliver(batch.frames, receive)
            if batch.HasField("flow"):
                self._deliver(self._take_flow(batch.flow), receive)

    def _meet_peer(self, early: list[Frame], *, takes_pieces: bool) -> None:
        self._early = None
        self._peer_takes_pieces = takes_pieces
        for frame in early:
            self.send(frame)

    def _deliver(self, frames: Iterable[Message], receive: Callable[[Any], None]) -> None:
        for frame in frames:
            if self._broken.done() or self._finishing:
                return
            self._lanes.arrived(frame)
            receive(frame)

    def _take_flow(self, flow: pb.Flow) -> list[Message]:
        """Returns the frames that its pieces complete."""
        if flow.mark:
            self._receipt = pb.Flow(receipt=flow.mark, arrived_at=time.monotonic(), lag=self._lag.seconds)
            self._lag.watch()
            self._wake.set()
        if flow.receipt:
            self._window.received(flow, time.monotonic())
            self._wake.set()
        try:
            return [self._incoming.FromString(whole) for whole in self._assembly.add(flow.pieces)]
        except DecodeError as error:
            self.cut(str(error))
            return []

    async def _write(self) -> None:
        while True:
            await self._wake.wait()
            while self._unsent or self._receipt or self._has_pieces_due():
                self._spoke = True
                batch = self._next_batch()
                pause = self._pause_after(batch)
                try:
                    await self._duplex.write(batch)
                except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
                    return  # the reader learns why
                if pause:
                    await asyncio.sleep(pause)
            if self._finishing and not self._backlog.lanes:
                self.cut("the stream was finished")
                return
            self._wake.clear()

    def _pause_after(self, batch: Any) -> float:
        if self._pause is None or self._unsent or self._backlog.lanes:
            return 0
        return self._pause(len(batch.frames))

    def _has_pieces_due(self) -> bool:
        return bool(self._backlog.lanes) and self._window.is_open

    def _next_batch(self) -> Any:
        batch = self._unsent.popleft() if self._unsent else self._batch()
        if self._receipt:
            batch.flow.CopyFrom(self._receipt)
            self._receipt = None
        if not self._window.marks:  # which tells the peer that we take pieces, and times the empty link
            batch.flow.mark = self._window.mark(time.monotonic())
        elif self._unsent:  # no piece may pass a whole frame of its lane
            self._mark_full(batch)
        elif self._has_pieces_due():
            self._add_pieces(batch.flow)
        return batch

    def _mark_full(self, batch: Any) -> None:
        if self._peer_takes_pieces:
            now = time.monotonic()
            self._window.sent(batch.ByteSize(), now)
            batch.flow.mark = self._window.mark(now, is_pressed=True)

    def _add_pieces(self, flow: pb.Flow) -> None:
        now = time.monotonic()
        size = self._backlog.fill(flow, self._window.batch_bytes(now))
        if self._window.sent(size, now):
            flow.mark = self._window.mark(now, is_pressed=bool(self._backlog.lanes))
        if not self._backlog.lanes:
            self._drained.set()

    async def _beat(self) -> None:
        """Sends an empty batch when nothing else was sent, and gives up a peer that neither speaks nor reads."""
        unread = 0
        while max(self.missed, unread) < self.patience:
            self._spoke = False
            try:
                async with asyncio.timeout(self.heartbeat) as self._sleep:
                    await asyncio.Future()
            except TimeoutError:
                self.missed += 1
            finally:
                self._sleep = None
            unread = unread + 1 if self._unsent and not self._spoke else 0
            if not self._spoke and not self._unsent:
                self._open_batch()
        self.cut(f"the peer did not respond for {self.heartbeat * self.patience:g} s")
