"""Accepts only as many connections as there are descriptors for.

Out of descriptors, the event loop would reset every new connection, and the facade could not dial its broker. So a
full door stops listening, and callers wait in the kernel's queue, or go to a sibling process. Meanwhile replies end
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

from gym_facade.connection import Connection
from gym_facade.descriptors import Descriptors, our_descriptors

_SWEEP_INTERVAL = 0.5

Listen = Callable[..., Awaitable[asyncio.AbstractServer]]

log = logging.getLogger(__name__)


class DoorLoop(uvloop.Loop):
    """Name it to uvicorn as `loop`, which has no other way to be told to stop accepting."""

    async def create_server(  # type: ignore[override]
        self, new_connection: Callable[[], Connection], *, sock: socket.socket, **options: Any
    ) -> "Door":
        return Door(sock, partial(super().create_server, **options), new_connection, our_descriptors())


class Door:
    """To uvicorn, it is asyncio's server."""

    def __init__(
        self, sock: socket.socket, listen: Listen, new_connection: Callable[[], Connection], descriptors: Descriptors
    ) -> None:
        self.is_full = False
        self._socket = sock
        self._listen = listen
        self._new_connection = new_connection
        self._descriptors = descriptors
        self._inside: set[Connection] = set()
        self._filled = asyncio.Event()
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._has_warned = False
        self._keeping = asyncio.create_task(self._keep())

    def close(self) -> None:
        self._keeping.cancel()

    async def wait_closed(self) -> None:
        await asyncio.wait([self._keeping])

    def entered(self, connection: Connection) -> None:
        self._inside.add(connection)
        if len(self._inside) > self._descriptors.max_held and not self._has_warned:
            self._has_warned = True
            log.warning("%s", self._descriptors.shortage)
        if len(self._inside) >= self._descriptors.connections:
            self.is_full = True
            self._has_room.clear()
            self._filled.set()

    def left(self, connection: Connection) -> None:
        self._inside.discard(connection)
        if self.is_full and len(self._inside) < self._descriptors.connections:
            self.is_full = False
            self._filled.clear()
            self._has_room.set()

    async def _keep(self) -> None:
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
                await self._filled.wait()

    def _admit(self) -> Connection:
        connection = self._new_connection()
        connection.door = self
        return connection

    async def _sweep(self) -> NoReturn:
        while True:
            await self._filled.wait()
            now = time.monotonic()
            for connection in list(self._inside):
                connection.close_if_idle(now)
            await asyncio.sleep(_SWEEP_INTERVAL)
