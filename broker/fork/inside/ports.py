"""Gives a server ports of its own, though it shares the host's network.

A port that it binds by number becomes a free one on loopback, and its own calls to that number follow. This changes
Python's `socket` class, so it reaches neither other programs nor C code.
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any

SERVED = 18765
"""The port on which a server is expected in its container."""
LOOPBACK = "127.0.0.1"

_LOOPBACKS = {socket.AF_INET: LOOPBACK, socket.AF_INET6: f"::ffff:{LOOPBACK}"}
_THIS_HOST = {"", "0.0.0.0", "::", "::1", "localhost", socket.gethostname(), *_LOOPBACKS.values()}


def redirect(port: int, on_listening: Callable[[], None]) -> None:
    """`port` stands for `SERVED`. The worker keeps it bound, so that it is nobody else's, and lets us bind it too."""
    actual = {(socket.SOCK_STREAM, SERVED): port}
    plain: Any = socket.SocketType
    has_listened = False

    def bind(self: socket.socket, address: Any) -> None:
        if self.family not in _LOOPBACKS or (self.type != socket.SOCK_STREAM and address[1] == 0):
            plain.bind(self, address)
        elif self.family == socket.AF_INET6 and self.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY):
            plain.bind(self, ("::1", 0))  # the twin of an IPv4 socket, which takes the calls
        else:
            asked = (self.type, address[1])
            if actual.get(asked) == port:
                self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            plain.bind(self, (_LOOPBACKS[self.family], actual.get(asked, 0)))
            if address[1]:
                actual[asked] = self.getsockname()[1]

    def listen(self: socket.socket, *backlog: int) -> None:
        nonlocal has_listened
        plain.listen(self, *backlog)
        if not has_listened and self.family in _LOOPBACKS and self.getsockname()[1] == port:
            has_listened = True
            on_listening()

    def destination(self: socket.socket, address: Any) -> Any:
        if self.family in _LOOPBACKS and address[0] in _THIS_HOST and (self.type, address[1]) in actual:
            return (_LOOPBACKS[self.family], actual[self.type, address[1]])
        return address

    def connect(self: socket.socket, address: Any) -> Any:
        return plain.connect(self, destination(self, address))

    def connect_ex(self: socket.socket, address: Any) -> Any:
        return plain.connect_ex(self, destination(self, address))

    for method in (bind, listen, connect, connect_ex):
        setattr(socket.socket, method.__name__, method)
