"""One end of a multiplexed stream.

A single writer sends whatever is ready at once, so batches grow by themselves under load. The reader never stops
reading. Heartbeats come from the event loop, so they find a frozen process as well as a dead link.

Frames leave in order, as fast as gRPC takes them. A large one crosses in pieces, so that on a slow link the peer keeps
hearing from us. A peer that takes no pieces is sent it whole.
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
from broker.wire.pieces import Assembly, pieces_of

MAX_MESSAGE_BYTES = MAX_BODY_BYTES + 16 * MIB
MAX_HEARTBEAT = 2.0
PATIENCE = 5
"""Heartbeats that a peer may miss, unless it is known to block."""
PIECE_BYTES = 128 * 1024
"""Of a piece, and of a batch of small frames. The peer hears nothing until one has crossed, yet each costs a write."""

_UNREAD_TIMES = 30
"""How much longer a write may take than a silence. The kernel takes megabytes at once, and on a slow link then none."""

Frame = TypeVar("Frame", bound=Message)
Pause = Callable[[int], float]
"""Seconds to wait after a batch of so many frames, so that the next is larger."""


class Break(NamedTuple):
    """Why a stream or a call ended, with gRPC's status when it gave one."""

    reason: str
    code: grpc.StatusCode | None = None


class Duplex(Protocol):
    """A client's call or a server's context."""

    def read(self) -> Awaitable[Any]: ...
    def write(self, message: Any, /) -> Awaitable[None]: ...


def heartbeat_for(timeout: float) -> float:
    """Seconds between heartbeats, such that a silent peer is noticed well within `timeout`."""
    return min(MAX_HEARTBEAT, timeout / (2 * PATIENCE))


class Stream(Generic[Frame]):
    def __init__(self, duplex: Duplex, batch: type[Any], heartbeat: float, pause: Pause | None = None) -> None:
        loop = asyncio.get_running_loop()
        self.heartbeat = heartbeat
        self.patience = PATIENCE
        self.missed = 0
        """Heartbeats since the peer was heard. Counted, not timed, so that our own pause is not held against it."""
        self._duplex = duplex
        self._batch = batch
        self._pause = pause
        self._unsent: deque[Any] = deque()
        self._room = 0
        """Bytes that the last unsent batch may still take."""
        self._has_opened = False
        self._peer_takes_pieces: asyncio.Future[bool] = loop.create_future()
        """Its first batch tells."""
        self._assembly = Assembly(MAX_MESSAGE_BYTES)
        self._spoke = False
        self._finishing = False
        self._wake = asyncio.Event()
        self._drained = asyncio.Event()
        self._broken: asyncio.Future[Break] = loop.create_future()
        self._sleep: asyncio.Timeout | None = None

    def send(self, frame: Frame, size: int = 0) -> None:
        """Queues a frame whose bulk is about `size` bytes. On a broken stream it is dropped."""
        if self._broken.done():
            return
        if size <= PIECE_BYTES:
            size = frame.ByteSize()  # a caller may not know of a long reason or list of names
        if not self._unsent or size > self._room:
            self._open_batch()
        self._room -= size
        self._unsent[-1].frames.append(frame)

    async def drain(self) -> bool:
        """Waits until no batch is queued. Returns whether the stream is still up."""
        while self._unsent and not self._broken.done():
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
            self._assembly = Assembly(MAX_MESSAGE_BYTES)
        return broken

    def _open_batch(self) -> None:
        self._unsent.append(self._batch())
        self._room = PIECE_BYTES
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
            if not self._peer_takes_pieces.done():
                self._peer_takes_pieces.set_result(batch.HasField("flow"))
            if batch.HasField("flow"):
                self._take_flow(batch)
            for frame in batch.frames:
                if self._broken.done() or self._finishing:
                    break
                receive(frame)

    def _take_flow(self, batch: Any) -> None:
        """Adds the frames that its pieces complete to its own."""
        if batch.flow.mark:  # we ask for no receipts, but a peer that does would wait for ever
            self._open_batch()
            self._unsent[-1].flow.CopyFrom(pb.Flow(receipt=batch.flow.mark, arrived_at=time.monotonic()))
        try:
            for frame in self._assembly.add(batch.flow.pieces):
                batch.frames.add().ParseFromString(frame)
        except DecodeError as error:
            self.cut(str(error))

    async def _write(self) -> None:
        while True:
            await self._wake.wait()
            while self._unsent:
                batch = self._unsent.popleft()
                pause = self._pause(len(batch.frames)) if self._pause and not self._unsent else 0
                try:
                    for message in await self._messages_for(batch):
                        self._spoke = True
                        await self._duplex.write(message)
                except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
                    return  # the reader learns why
                if pause:
                    await asyncio.sleep(pause)
            self._drained.set()
            if self._finishing:
                self.cut("the stream was finished")
                return
            self._wake.clear()

    async def _messages_for(self, batch: Any) -> Iterable[Any]:
        if not self._has_opened:
            self._has_opened = True
            batch.flow.SetInParent()  # which tells the peer that we take pieces
        elif len(batch.frames) == 1 and batch.frames[0].ByteSize() > PIECE_BYTES and await self._peer_takes_pieces:
            pieces = pieces_of(batch.frames[0].SerializeToString(), PIECE_BYTES)
            return (self._batch(flow=pb.Flow(pieces=[piece])) for piece in pieces)
        return [batch]

    async def _beat(self) -> None:
        """Sends an empty batch when nothing else was sent, and gives up a peer that does not speak or does not read."""
        unread = 0
        while self.missed < self.patience and unread < self.patience * _UNREAD_TIMES:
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
