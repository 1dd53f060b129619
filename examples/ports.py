"""Ports for servers that bind them long after they were chosen, while other processes choose theirs."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_PORTS = range(20_100, 32_700)
"""Above those that Gym and Ray choose from by default, and below those that Linux gives to any socket that asks."""
_BLOCK = 100


@contextmanager
def port_block() -> Iterator[range]:
    """One that nobody else is given meanwhile. It is ours while we hold an abstract socket of its name."""
    with socket.socket(socket.AF_UNIX) as lock:
        for first in _PORTS[::_BLOCK]:
            if _binds(lock, f"\0episode-broker-ports-{first}"):
                yield range(first, first + _BLOCK)
                return
    raise RuntimeError(f"every port in {_PORTS} is taken")


def free_port() -> int:
    """Nobody else is given it, however long its server takes to start, and while that server is down."""
    while True:
        port = next(_unused_ports)
        with socket.socket() as probe:
            if _binds(probe, ("127.0.0.1", port)):
                return port


def _own_ports() -> Iterator[int]:
    with ExitStack() as held:
        while True:
            yield from held.enter_context(port_block())


def _binds(unbound: socket.socket, address: str | tuple[str, int]) -> bool:
    try:
        unbound.bind(address)
    except OSError:
        return False
    return True


_unused_ports = _own_ports()
