"""Gives a server ports of its own, though it shares the host's network.

A port that it binds by number becomes a free one on loopback, and its own calls to that number follow. This changes
Python's `socket` class, so it reaches neither other programs nor C code.
"""

from __future__ import annotations

import os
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
    listener: int | None = None

    def bind(self: socket.socket, address: Any) -> None:
        if self.family not in _LOOPBACKS or (self.type != socket.SOCK_STREAM and address[1] == 0):
            plain.bind(self, address)
        elif self.family == socket.AF_INET6 and self.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY):
            plain.bind(self, ("::1", 0))  # the twin of an IPv4 socket, which takes the calls
        elif (self.type, address[1]) == (socket.SOCK_STREAM, SERVED):
            become_the_listener(self)
        else:
            plain.bind(self, (_LOOPBACKS[self.family], actual.get((self.type, address[1]), 0)))
            if address[1]:
                actual[self.type, address[1]] = self.getsockname()[1]

    def become_the_listener(self: socket.socket) -> None:
        """Listens at once, since uvloop or a child process would do so unseen. Calls wait until they are accepted."""
        nonlocal listener
        if listener is None:
            self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            plain.bind(self, (_LOOPBACKS[self.family], port))
            self.listen()
            listener = os.dup(self.fileno())  # the server may only be trying whether its port is free
            on_listening()
        else:
            os.dup2(listener, self.fileno(), inheritable=False)
            self.settimeout(self.gettimeout())

    def destination(self: socket.socket, address: Any) -> Any:
        if self.family in _LOOPBACKS and address[0] in _THIS_HOST and (self.type, address[1]) in actual:
            return (_LOOPBACKS[self.family], actual[self.type, address[1]])
        return address

    def connect(self: socket.socket, address: Any) -> Any:
        return plain.connect(self, destination(self, address))

    def connect_ex(self: socket.socket, address: Any) -> Any:
        return plain.connect_ex(self, destination(self, address))

    for method in (bind, connect, connect_ex):
        setattr(socket.socket, method.__name__, method)
