"""Keeps the heads of a connection's requests within what uvicorn can take.

uvicorn would keep a head that never ends in memory, so that is refused. And it answers a path of over 64 KiB itself,
without our cookie. A model could shed its cookie by naming such a tool, since some Gyms keep only the last reply's. So
the path is cut short, and the name is then one more unknown tool.
"""

import httptools

from broker.episodes import MAX_ARGUMENT_BYTES, MIB

_KEPT_PATH_BYTES = 32 * 1024
_MAX_PATH_BYTES = MAX_ARGUMENT_BYTES
"""More than any model writes."""
_MAX_HEAD_BYTES = MIB
_TOO_LARGE = b"The request's headers are over %d MiB, or its path over %d." % (
    _MAX_HEAD_BYTES // MIB,
    _MAX_PATH_BYTES // MIB,
)
REFUSAL = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain; charset=utf-8\r\nconnection: close\r\n"
    b"content-length: %d\r\n\r\n%s" % (len(_TOO_LARGE), _TOO_LARGE)
)


class HeadLimiter:
    """Follows the requests with a parser of its own, which keeps nothing."""

    __slots__ = ("_head_bytes", "_in_head", "_overlong", "_parser", "_path_bytes", "is_too_large")

    def __init__(self) -> None:
        self.is_too_large = False
        self._parser = httptools.HttpRequestParser(self)
        self._in_head = True
        self._head_bytes = 0
        self._path_bytes = 0
        self._overlong: list[tuple[bytes, int]] = []
        """Each part of a path that goes past what is kept, and how many of its bytes do not."""

    def admitted(self, data: bytes) -> bytes:
        """What uvicorn is given of the bytes that have arrived."""
        try:  # noqa: SIM105 - a context manager costs more than the parsing
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            pass  # uvicorn will meet the same, and answer it
        while self._overlong:
            part, kept = self._overlong.pop(0)
            data = data.replace(part, part[:kept], 1)
        if self._in_head:
            self._head_bytes += len(data)
            self.is_too_large = self._head_bytes > _MAX_HEAD_BYTES or self._path_bytes > _MAX_PATH_BYTES
        return data

    # What follows is httptools' protocol.

    def on_message_begin(self) -> None:
        self._in_head = True
        self._head_bytes = 0
        self._path_bytes = 0

    def on_url(self, part: bytes) -> None:
        room = _KEPT_PATH_BYTES - self._path_bytes
        self._path_bytes += len(part)
        if self._path_bytes > _KEPT_PATH_BYTES:
            self._overlong.append((part, max(0, room)))

    def on_headers_complete(self) -> None:
        self._in_head = False
