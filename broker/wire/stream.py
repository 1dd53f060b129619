"""One end of a multiplexed stream.

A single writer sends whatever is ready at once, so batches grow by themselves under load. The reader never stops
reading. Heartbeats come from the event loop, so they find a frozen process as well as a dead link.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from broker.episodes import MAX_BODY_BYTES, MIB

BATCH_BYTES = MIB
MAX_MESSAGE_BYTES = MAX_BODY_BYTES + 16 * MIB
MAX_HEARTBEAT = 2.0
PATIENCE = 5
"""Heartbeats that a peer may miss, unless it is known to block."""

_CROWD = 4
_FRAME_OVERHEAD = 128

Frame = TypeVar("Frame", bound=Message)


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
    def __init__(self, duplex: Duplex, batch: Callable[[], Any], heartbeat: float, pause: float = 0) -> None:
        """`pause` is how long to wait after a crowded batch, so that the next is larger."""
        self.heartbeat = heartbeat
        self.patience = PATIENCE
        self.missed = 0
        """Heartbeats since the peer was heard. Counted, not timed, so that our own pause is not held against it."""
        self._duplex = duplex
        self._batch = batch
        self._pause = pause
        self._unsent: deque[Any] = deque()
        self._last_bytes = 0
        self._spoke = False
        self._finishing = False
        self._wake = asyncio.Event()
        self._broken: asyncio.Future[Break] = asyncio.get_running_loop().create_future()
        self._sleep: asyncio.Timeout | None = None

    def send(self, frame: Frame, size: int = 0) -> None:
        """Queues a frame whose bulk is about `size` bytes. On a broken stream it is dropped."""
        if self._broken.done():
            return
        size += _FRAME_OVERHEAD
        if not self._unsent or self._last_bytes + size > BATCH_BYTES:
            self._open_batch()
        self._last_bytes += size
        self._unsent[-1].frames.append(frame)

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
        return broken

    def _open_batch(self) -> None:
        self._unsent.append(self._batch())
        self._last_bytes = 0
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
            for frame in batch.frames:
                if self._broken.done() or self._finishing:
                    return
                receive(frame)

    async def _write(self) -> None:
        while True:
            await self._wake.wait()
            while self._unsent:
                self._spoke = True
                crowded = len(self._unsent) == 1 and len(self._unsent[0].frames) >= _CROWD
                try:
                    await self._duplex.write(self._unsent.popleft())
                except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
                    return  # the reader learns why
                if crowded and self._pause:
                    await asyncio.sleep(self._pause)
            if self._finishing:
                self.cut("the stream was finished")
                return
            self._wake.clear()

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
