"""Accepts only as many connections as there are descriptors for.

Out of descriptors, the event loop would reset every new connection, and the facade could not dial its broker. So a
full listener stops listening, and callers wait in the kernel's queue, or go to a sibling process. Meanwhile replies end
their connections and idle ones are closed, so that the queue moves.
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

import uvloop

from gym_facade.server.connection import Connection, Count
from gym_facade.server.descriptors import Descriptors, our_descriptors

_SWEEP_INTERVAL = 0.5

Listen = Callable[..., Awaitable[asyncio.AbstractServer]]

log = logging.getLogger(__name__)


class ListenerLoop(uvloop.Loop):
    """Name it to uvicorn as `loop`, which has no other way to be told to stop accepting."""

    async def create_server(  # type: ignore[override]
        self, new_connection: Callable[[], Connection], *, sock: socket.socket, **options: Any
    ) -> "Listener":
        return Listener(sock, partial(super().create_server, **options), new_connection, our_descriptors())


class Listener:
    """To uvicorn, it is asyncio's server."""

    def __init__(
        self, sock: socket.socket, listen: Listen, new_connection: Callable[[], Connection], descriptors: Descriptors
    ) -> None:
        self.full = asyncio.Event()
        self._socket = sock
        self._listen = listen
        self._new_connection = new_connection
        self._descriptors = descriptors
        self._connections: set[Connection] = set()
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._has_warned = False
        self._running = asyncio.create_task(self._run())

    def close(self) -> None:
        self._running.cancel()

    async def wait_closed(self) -> None:
        await asyncio.wait([self._running])

    def add(self, connection: Connection) -> None:
        self._connections.add(connection)
        if len(self._connections) > self._descriptors.max_held and not self._has_warned:
            self._has_warned = True
            log.warning("%s", self._descriptors.shortage)
        if len(self._connections) >= self._descriptors.connections:
            self._has_room.clear()
            self.full.set()

    def remove(self, connection: Connection) -> None:
        self._connections.discard(connection)
        if self.full.is_set() and len(self._connections) < self._descriptors.connections:
            self.full.clear()
            self._has_room.set()

    async def _run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._accept())
            group.create_task(self._sweep())

    async def _accept(self) -> NoReturn:
        while True:
            await self._has_room.wait()
            try:
                # A server closes the socket that it is given. Ours stays open, and with it the kernel's queue.
                server = await self._listen(self._admit, sock=self._socket.dup())
            except OSError as error:
                log.error("cannot accept connections for now: %s", error)
                await asyncio.sleep(_SWEEP_INTERVAL)
                continue
            with contextlib.closing(server):
                await self.full.wait()

    def _admit(self) -> Connection:
        connection = self._new_connection()
        connection.count = Count(self.add, self.remove, self.full)
        return connection

    async def _sweep(self) -> NoReturn:
        while True:
            await self.full.wait()
            now = time.monotonic()
            for connection in list(self._connections):
                connection.close_if_idle(now)
            await asyncio.sleep(_SWEEP_INTERVAL)
