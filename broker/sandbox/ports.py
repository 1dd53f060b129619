"""The way into an episode's network: a port of the host's loopback, whose connections the worker passes on."""

import asyncio
import contextlib
import errno
import os
import socket
import time
from collections.abc import Coroutine

from broker.sandbox.helper import Helper, Job

_LOOPBACK = "127.0.0.1"
_CHUNK = 2**16
_PAUSE_AFTER_ERROR = 0.1
_SHORTEST_PAUSE = 0.002
_PAUSE_SHARE = 1 / 20
"""Of the time that a server has taken so far."""


class Ports:
    def __init__(self, helper: Helper, network: int) -> None:
        """`network` is a descriptor of the episode's namespace, or of a process in it."""
        self._helper = helper
        self._network = network
        self._loop = asyncio.get_running_loop()
        self._listeners: list[socket.socket] = []
        self._tasks: set[asyncio.Task[None]] = set()

    def reach(self, port: int) -> str:
        """An address of this host's, as HOST:PORT. It is nobody else's until `close`, whatever happens inside."""
        listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self._listeners.append(listener)
        listener.setblocking(False)
        self._run(self._accept(listener, port))
        return f"{_LOOPBACK}:{listener.getsockname()[1]}"

    async def until_listening(self, port: int, ended: asyncio.Event) -> bool:
        """Returns False if `ended` comes first."""
        began = time.monotonic()
        with contextlib.suppress(ConnectionError), await self._new_socket() as probe:
            while not ended.is_set():
                probe.connect_ex((_LOOPBACK, port))  # on loopback, a second call has the first one's outcome
                if probe.connect_ex((_LOOPBACK, port)) in (0, errno.EISCONN):
                    return True
                await asyncio.sleep(max(_SHORTEST_PAUSE, _PAUSE_SHARE * (time.monotonic() - began)))
        await ended.wait()
        return False

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for listener in self._listeners:
            listener.close()

    def _run(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _accept(self, listener: socket.socket, port: int) -> None:
        while True:
            try:
                outer, _ = await self._loop.sock_accept(listener)
            except OSError:  # out of descriptors, say. Closing the port would let another episode take it.
                await asyncio.sleep(_PAUSE_AFTER_ERROR)
            else:
                self._run(self._relay(outer, port))

    async def _relay(self, outer: socket.socket, port: int) -> None:
        with outer, contextlib.suppress(OSError), await self._new_socket() as inner:
            await self._loop.sock_connect(inner, (_LOOPBACK, port))
            async with asyncio.TaskGroup() as both:
                both.create_task(self._copy(outer, inner))
                both.create_task(self._copy(inner, outer))

    async def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := await self._loop.sock_recv(source, _CHUNK):
                await self._loop.sock_sendall(sink, data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    async def _new_socket(self) -> socket.socket:
        with contextlib.closing(Job()) as job:
            await job.start(self._helper, {"do": "socket"}, [self._network])
            with contextlib.suppress(ProcessLookupError):
                if await job.answer():
                    made = socket.socket(fileno=os.dup(job.descriptors[0].fileno()))
                    made.setblocking(False)
                    return made
        raise ConnectionRefusedError("the sandbox has ended")
