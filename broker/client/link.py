"""A client's one stream to the broker, kept up for as long as the client lives.

Requests outlive streams: after a reconnect every unanswered one is sent again, and the broker knows it by its id.
A request fails only when the broker has been away for `timeout` seconds of its wait, or refuses the client.
"""

import asyncio
import itertools
import logging
import secrets
import time
from dataclasses import dataclass
from typing import NoReturn

import tenacity

from broker.episodes import BrokerError, Kind
from broker.wire import broker_pb2 as pb
from broker.wire.broker_pb2_grpc import BrokerServiceStub
from broker.wire.channel import RECONNECT_WAIT, REFUSED, Credentials, dial, explain
from broker.wire.stream import Break, Stream, heartbeat_for

BROKER_TIMEOUT = 60.0
_MAX_NOTICES = 1 << 16
_CROWD = 4
_MIN_PAUSE = 0.006
_MAX_PAUSE = 0.020
_PAUSE_PER_FRAME = 0.0005

log = logging.getLogger(__name__)


def pause_after(frames: int) -> float:
    """A batch costs as much as several calls on each of four hops, and the hops after this one inherit its size.

    A larger batch keeps those hops busy for longer, so the next would spend much of a longer pause waiting anyway.
    """
    if frames < _CROWD:
        return 0
    return min(_MAX_PAUSE, max(_MIN_PAUSE, frames * _PAUSE_PER_FRAME))


@dataclass(slots=True)
class _Pending:
    frame: pb.Request
    size: int
    since: float
    reply: asyncio.Future[pb.Reply]


class Link:
    def __init__(
        self, address: str, credentials: Credentials, timeout: float, max_held: int, max_waiting: int, job: str
    ) -> None:
        self.is_up = False
        self._address = address
        self._credentials = credentials
        self._timeout = timeout
        self._hello = pb.Hello(
            client=secrets.token_hex(8),
            max_held=max_held,
            max_waiting=max_waiting,
            heartbeat=heartbeat_for(timeout),
            job=job,
        )
        self._ids = itertools.count(1)
        self._pending: dict[int, _Pending] = {}
        self._notices: dict[int, pb.Request] = {}
        self._told = asyncio.Event()
        self._stream: Stream[pb.Request] | None = None
        self._down_since = time.monotonic()
        self._cause: BrokerError | None = None
        self._refusal_logged = False

    def ask(self, frame: pb.Request, size: int = 0) -> asyncio.Future[pb.Reply]:
        frame.id = next(self._ids)
        reply: asyncio.Future[pb.Reply] = asyncio.get_running_loop().create_future()
        self._pending[frame.id] = _Pending(frame, size, time.monotonic(), reply)
        if self._stream:
            self._stream.send(frame, size)
        return reply

    def abandon(self, episode: str, abandon: pb.Abandon) -> None:
        self._pending.pop(abandon.request, None)
        self.tell(pb.Request(episode=episode, abandon=abandon))

    def tell(self, frame: pb.Request) -> None:
        """Sends a request whose reply nobody waits for, however long the broker is away."""
        if len(self._notices) >= _MAX_NOTICES:
            del self._notices[next(iter(self._notices))]
        frame.id = next(self._ids)
        self._notices[frame.id] = frame
        if self._stream:
            self._stream.send(frame)

    async def flush(self) -> None:
        """Waits until the broker has what `tell` was given, unless it is away."""
        while self._notices and self.is_up:
            self._told.clear()
            await self._told.wait()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._expire())
                while True:
                    # A stream that came up resets the backoff.
                    retry = tenacity.retry_if_result(lambda was_up: not was_up)
                    await tenacity.AsyncRetrying(wait=RECONNECT_WAIT, retry=retry)(self._connect)
        finally:
            self._fail(list(self._pending), "the client was closed.")

    async def _connect(self) -> bool:
        """Runs one stream to its end. Returns whether the broker answered its hello."""
        async with dial(self._address, self._credentials) as channel:
            call = BrokerServiceStub(channel).Play(metadata=self._credentials.metadata)  # type: ignore[no-untyped-call]
            stream = Stream[pb.Request](call, pb.PlayRequest, self._hello.heartbeat, pause_after)
            self._stream = stream
            self._hello.stream += 1
            stream.send(pb.Request(hello=self._hello))
            for notice in self._notices.values():
                stream.send(notice)
            for pending in self._pending.values():
                stream.send(pending.frame, pending.size)
            try:
                broken = await stream.run(self._receive)
                return self._broke(broken, silence=stream.missed * stream.heartbeat)
            finally:
                self._stream = None

    def _broke(self, broken: Break, silence: float) -> bool:
        was_up = self.is_up
        self.is_up = False
        self._cause = explain(self._address, broken)
        self._told.set()
        if was_up:
            self._down_since = time.monotonic() - silence
            log.warning("lost the broker at %s (%s); reconnecting", self._address, broken.reason)
        if broken.code in REFUSED:
            if self._pending and not self._refusal_logged:
                self._refusal_logged = True
                log.error("%s", self._cause)
            self._fail(list(self._pending), str(self._cause))
        return was_up

    def _receive(self, reply: pb.Reply) -> None:
        if pending := self._pending.pop(reply.id, None):
            if not pending.reply.done():
                pending.reply.set_result(reply)
        elif reply.id == 0:  # the hello's
            self.is_up = True
            self._refusal_logged = False
            if self._cause:
                log.info("connected to the broker at %s", self._address)
        elif self._notices.pop(reply.id, None):
            self._told.set()

    async def _expire(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._hello.heartbeat / 2)
            cutoff = time.monotonic() - self._timeout
            if not self.is_up and self._down_since <= cutoff:
                late = [number for number, pending in self._pending.items() if pending.since <= cutoff]
                self._fail(late, f"gave up after broker-timeout ({self._timeout:g} s): {self._cause}")

    def _fail(self, numbers: list[int], reason: str) -> None:
        failure = pb.Failure(kind=Kind.BROKER_UNREACHABLE, reason=reason)
        for number in numbers:
            pending = self._pending.pop(number)
            if not pending.reply.done():
                pending.reply.set_result(pb.Reply(id=number, failure=failure))
            # The caller has been told that the episode failed, so it must not be scored if the broker comes back.
            self.tell(pb.Request(episode=pending.frame.episode, close=failure))
