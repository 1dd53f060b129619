"""What the routes need of an HTTP connection and ASGI does not give them.

Gym's client sends a request again when its connection drops before any reply, and fails the rollout when it drops
halfway through one. So a `Connection`:

- hangs up without a reply, which is how to tell Gym "later";
- writes a reply's head and body together;
- cancels the request in hand when the caller goes, and reports a cut that may have swallowed a reply;
- cuts an overlong path short, and refuses a head that never ends: see `long_paths`;
- gives up its descriptor when others wait for one: see `listener`.

It stands between asyncio's transport and uvicorn's protocol, and knows each only by asyncio's interfaces. The app
finds it in the request's `scope["state"]`. Under any other server there is none: see `disconnects`.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gym_facade.server.long_paths import REFUSAL, HeadLimiter

KEEP_ALIVE = 75
"""Seconds. Gym's client keeps an idle connection for 15, and must be the one to close it."""

_STATE_KEY = "episode_broker.connection"
_DOUBT_WINDOW = 10.0
"""A connection that ends sooner than this after a reply was cut, not retired by Gym's client."""
_REQUEST_GRACE = 10.0
"""Seconds for which a caller that is about to send a request may be silent before its connection counts as idle."""
_REPLY_GRACE = 1.0
"""The same after a reply."""


def connection_of(scope: Scope) -> "Connection | None":
    state: dict[str, Connection] | None = scope.get("state")
    return state.get(_STATE_KEY) if state else None


def unheard_reply() -> Response:
    """For a caller that is gone or was hung up on. A server logs an error unless every request gets a reply."""
    return Response(status_code=503)


class Count(NamedTuple):
    """A listener's, of its open connections."""

    add: Callable[["Connection"], None]
    remove: Callable[["Connection"], None]
    full: asyncio.Event


class Connection(asyncio.Protocol):
    """Pass the class to uvicorn as `http`."""

    __slots__ = ("_doubt", "_doubt_end", "_handler", "_head", "_http", "_idle_from", "_state", "_transport", "count")

    def __init__(self, *, app_state: dict[str, Any], **arguments: Any) -> None:
        self.count: Count | None = None
        self._state = app_state | {_STATE_KEY: self}
        self._http: asyncio.Protocol = HttpToolsProtocol(app_state=self._state, **arguments)
        self._head = HeadLimiter()
        self._handler: asyncio.Task[object] | None = None
        self._doubt: Callable[[], None] | None = None
        self._doubt_end = 0.0
        self._idle_from = time.monotonic() + _REQUEST_GRACE

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the app for one request."""
        handler = asyncio.current_task()
        head: Message | None = None
        has_replied = False

        async def send_together(message: Message) -> None:
            nonlocal head, has_replied
            if message["type"] == "http.response.start":
                head = _closing(message) if self.count and self.count.full.is_set() else message
                return
            if head:
                await send(head)
                head = None
                has_replied = True
            await send(message)
            if not message.get("more_body"):
                self._handler = None
                self._idle_from = time.monotonic() + _REPLY_GRACE

        self._handler = handler
        try:
            await app(scope, receive, send_together)
        except asyncio.CancelledError:
            # The caller has gone, or we are stopping. A 500 would reach the model as the tool's output.
            self.hang_up()
            if not has_replied:
                await unheard_reply()(scope, receive, send)
        finally:
            if self._handler is handler:  # or else it is the next request's
                self._handler = None

    def hang_up(self) -> None:
        """Whatever is written from now on is dropped."""
        self._transport.close()

    def doubt_if_cut(self, doubt: Callable[[], None]) -> None:
        """Calls `doubt` if the reply that is about to be sent may not have arrived."""
        if self._transport.is_closing():
            doubt()
        else:
            self._doubt = doubt
            self._doubt_end = time.monotonic() + _DOUBT_WINDOW

    def close_if_idle(self, now: float) -> None:
        if not self._handler and now > self._idle_from:
            self._transport.close()

    # What follows is asyncio's protocol interface.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = _GatheringTransport(cast(asyncio.Transport, transport))
        self._http.connection_made(cast(asyncio.Transport, self._transport))
        if self.count:
            self.count.add(self)

    def data_received(self, data: bytes) -> None:
        self._doubt = None  # a caller that sends its next request has read the last reply
        self._idle_from = time.monotonic() + _REQUEST_GRACE
        self._http.data_received(self._head.admitted(data))
        if self._head.is_too_large:
            self._transport.write(REFUSAL)
            self._transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.count:
            self.count.remove(self)
        self._http.connection_lost(exc)
        del self._state[_STATE_KEY]  # a cycle, which would wait for the collector
        if self._handler:
            self._handler.cancel()
        if self._doubt and time.monotonic() < self._doubt_end:
            self._doubt()

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()


def _closing(head: Message) -> Message:
    return {**head, "headers": [*head.get("headers", ()), (b"connection", b"close")]}


class _GatheringTransport:
    """A transport that makes one write of all that it is given in a turn of the event loop.

    A batch of replies is then made first and written afterwards, which costs less than taking turns with the kernel.
    """

    __slots__ = ("_call_soon", "_gathered", "_transport", "is_closing")

    def __init__(self, transport: asyncio.Transport) -> None:
        self.is_closing = transport.is_closing
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._gathered: list[bytes] = []

    def write(self, data: bytes) -> None:
        if not self._gathered:
            self._call_soon(self._flush)
        self._gathered.append(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        gathered = self._gathered
        self._gathered = []
        if gathered and not self.is_closing():
            self._transport.writelines(gathered)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
