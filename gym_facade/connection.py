"""An HTTP connection as the routes need it: whether its caller is still there, a way to hang up, and a whole reply."""

import asyncio
from collections.abc import Callable

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

SCOPE_KEY = "episode_broker.connection"
KEEP_ALIVE = 75
"""Seconds. Gym's client keeps an idle connection for 15, and must be the one to close it."""

_MAX_HEAD_BYTES = 1 << 20
_DOUBT_WINDOW = 10.0
"""A connection that ends sooner than this after a reply was cut, not retired by Gym's client."""


class Connection(HttpToolsProtocol):
    handler: asyncio.Task[object] | None = None
    """Cancelled if the caller goes."""
    lost = False
    _doubt: tuple[float, Callable[[], None]] | None = None
    _head_bytes: int | None = 0

    def doubt_if_cut(self, doubt: Callable[[], None]) -> None:
        """Calls `doubt` if the reply now being written may not have arrived."""
        self._doubt = self.loop.time() + _DOUBT_WINDOW, doubt

    def hang_up(self, cycle: RequestResponseCycle) -> None:
        """Ends the connection without a reply, which Gym's client answers by sending the request again."""
        cycle.disconnected = True
        self.transport.close()

    def reply(self, cycle: RequestResponseCycle, status: int, headers: bytes, body: bytes) -> None:
        """In one write, where ASGI makes two. Gym resends when it gets no reply, but fails on half of one."""
        if self.transport.is_closing():
            return self.hang_up(cycle)
        closing = b"" if cycle.keep_alive else b"connection: close\r\n"
        head = b"%s%s%scontent-length: %d\r\n\r\n" % (STATUS_LINE[status], headers, closing, len(body))
        self.transport.writelines((head, body))
        cycle.response_started = cycle.response_complete = True
        if closing:
            self.transport.close()
        cycle.on_response()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response("The request's path and headers are over 1 MiB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._doubt, self._head_bytes = None, 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()
        self.scope[SCOPE_KEY] = self, self.cycle  # type: ignore[literal-required]

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.lost = True
        if self.handler:
            self.handler.cancel()
        elif self._doubt and self.loop.time() < self._doubt[0]:
            self._doubt[1]()
