"""One episode's server, as the worker sees it. Its port is nobody else's until `stop`, even if the server has died."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Sequence

from broker.fork.inside.episode import LISTENING
from broker.fork.inside.ports import LOOPBACK
from broker.fork.output import Output
from broker.fork.process import TemplateProcess

_CREDENTIALS = struct.Struct("iII")


class ServerFailed(Exception):
    """A server ended before it listened. The message is one line, with the end of its output."""


class TemplateEnded(ServerFailed):
    """Through no fault of the server's, so another template may start it."""


class Server:
    url: str
    """What port 18765 is in the container."""
    pid: int
    """As the worker sees it."""

    def __init__(self, template: TemplateProcess) -> None:
        self._template = template
        self._loop = asyncio.get_running_loop()
        self._settled = asyncio.Event()  # it listens, or has ended
        self._ended = asyncio.Event()
        self._status: int | None = None  # stays None if the template ended first
        self._is_stopping = False
        self._resources = contextlib.ExitStack()

    async def start(self, trial: Sequence[int] = ()) -> None:
        """Returns when it listens. Leaves nothing behind if it fails or is cancelled."""
        try:
            await self._request(trial)
        except BaseException:
            self._resources.close()
            raise
        try:
            await self._settled.wait()
            if self._ended.is_set():
                raise self._failure()
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        """Returns when every process of the episode is gone. If it is cancelled, all is released a moment later."""
        self._is_stopping = True
        if self._ended.is_set():
            self._resources.close()
        else:
            self._channel.shutdown(socket.SHUT_WR)
        await self._ended.wait()
        if self._status is None:
            await self._template.wait()

    def last_output(self) -> str:
        """Until it is stopped."""
        return self._output.tail()

    async def _request(self, trial: Sequence[int]) -> None:
        port = self._reserve_port()
        self.url = f"http://{LOOPBACK}:{port}"
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._resources.enter_context(self._channel)
            self._channel.setblocking(False)
            self._channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)  # the kernel then names each sender
            self._loop.add_reader(self._channel, self._hear)
            self._resources.callback(self._loop.remove_reader, self._channel)
            self._output = self._resources.enter_context(contextlib.closing(Output()))
            with self._output.writing as output:
                await self._template.request(port, [output.fileno(), theirs.fileno(), *trial])

    def _reserve_port(self) -> int:
        reservation = self._resources.enter_context(socket.socket())
        reservation.bind((LOOPBACK, 0))
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # after the bind, so that the port was free
        return int(reservation.getsockname()[1])

    def _hear(self) -> None:
        message, ancillary, _, _ = self._channel.recvmsg(64, socket.CMSG_SPACE(_CREDENTIALS.size))
        if message == LISTENING:
            [(_, _, credentials)] = ancillary
            self.pid, _, _ = _CREDENTIALS.unpack(credentials)
        else:
            self._note_end(int(message) if message else None)
        self._settled.set()

    def _note_end(self, status: int | None) -> None:
        self._status = status
        self._ended.set()
        self._loop.remove_reader(self._channel)
        if self._is_stopping:
            self._resources.close()

    def _failure(self) -> ServerFailed:
        if self._status is None:
            return TemplateEnded("the process that forks the servers ended while this one started")
        return ServerFailed(f"the server ended with status {self._status} as it started: {self.last_output()}")
