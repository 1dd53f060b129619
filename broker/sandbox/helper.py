"""A helper's process and the jobs that it forks, as the worker sees them. linux/forker.py is their other side.

When a helper ends, so does every episode that it started. The kernel kills it when the thread that started it ends,
which is that of the worker's event loop.
"""

import asyncio
import contextlib
import errno
import io
import json
import os
import socket
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from broker.sandbox.linux.forker import LONGEST_MESSAGE, MOST_DESCRIPTORS
from broker.sandbox.output import Output
from broker.sandbox.resources import Resources

Message = dict[str, Any]

_EXIT_GRACE = 5.0
_CREDENTIALS = struct.Struct("iII")
_DESCRIPTOR = struct.Struct("i")
_ANCILLARY = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_SPACE(MOST_DESCRIPTORS * _DESCRIPTOR.size)


class Helper:
    def __init__(self) -> None:
        self._is_open = False
        self._sending = asyncio.Lock()
        self._resources = Resources()

    async def start(self, command: Sequence[str], plan: str, folder: Path, variables: Mapping[str, str]) -> Message:
        """Returns its first message, or else an `ending` with its last output. Close it in any case.

        `plan` is its input, and the number of its socket follows `command`.
        """
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._resources.enter_context(self._control)
            self._control.setblocking(False)
            output = self._resources.enter_context(contextlib.closing(Output()))
            with output.writing:
                self._process = await asyncio.create_subprocess_exec(
                    *command,
                    str(theirs.fileno()),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=output.writing,
                    stderr=output.writing,
                    pass_fds=[theirs.fileno()],
                    cwd=folder,
                    env=variables,
                    start_new_session=True,
                )
        self._resources.push_async_callback(self._end)
        assert self._process.stdin
        self._process.stdin.write(plan.encode())
        self._process.stdin.close()
        first = await asyncio.get_running_loop().sock_recv(self._control, LONGEST_MESSAGE)
        self._is_open = bool(first)
        return json.loads(first) if first else {"ending": output.tail()}

    @property
    def takes_requests(self) -> bool:
        """Unasked, it sends nothing after its first message, so its socket is readable only once it has ended."""
        try:
            return self._is_open and bool(self._control.recv(1))
        except BlockingIOError:
            return True
        except ConnectionError:
            return False

    async def request(self, message: Message, descriptors: Sequence[int]) -> None:
        """If it has ended, the descriptors go nowhere, which is the caller's answer."""
        encoded = json.dumps(message).encode()
        if len(encoded) > LONGEST_MESSAGE:
            raise OSError(errno.E2BIG, os.strerror(errno.E2BIG))
        async with self._sending:
            while self._is_open:
                try:
                    socket.send_fds(self._control, [encoded], descriptors)
                    return
                except BlockingIOError:
                    await until_ready(self._control.fileno(), to_write=True)
                except ConnectionError:
                    return

    async def wait(self) -> None:
        await self._process.wait()

    async def close(self) -> None:
        self._is_open = False
        await self._resources.release()

    async def _end(self) -> None:
        """Left to end by itself, the process outlasts every episode. Killed, it takes them with it a moment later."""
        self._control.shutdown(socket.SHUT_RDWR)
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.wait(), _EXIT_GRACE)
        finally:
            if self._process.returncode is None:
                self._process.kill()
        async with self._sending:  # so that no request is still waiting on the socket as it closes
            await self.wait()


class Job:
    """One request. Closing it kills its fork, and closes the descriptors that came with its answer."""

    pid: int
    """Of whoever answered, as the worker sees it."""

    def __init__(self) -> None:
        self.descriptors: list[io.FileIO] = []
        self.status: int | None = None
        self.has_lost_helper = False
        """It ended with no status, since the helper did first."""
        self._is_sent = False
        self.ended = asyncio.Event()
        self._answer: Message | None = None
        self._settled = asyncio.Event()  # it has answered, or ended
        self._loop = asyncio.get_running_loop()
        self._channel, self._theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.setblocking(False)
        self._channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)  # the kernel then names each sender
        self._loop.add_reader(self._channel, self._hear)

    async def start(self, helper: Helper, message: Message, descriptors: Sequence[int] = ()) -> None:
        with self._theirs:
            await helper.request(message, [self._theirs.fileno(), *descriptors])
        self._is_sent = True

    async def answer(self) -> bool:
        """Returns whether it gave one before it ended. Raises the `OSError` that it met."""
        await self._settled.wait()
        if self._answer and "error" in self._answer:
            raise error_in(self._answer)
        return self._answer is not None

    def kill(self) -> None:
        self._theirs.close()
        if not self.ended.is_set():
            self._channel.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._theirs.close()
        self._note_end()
        for file in self.descriptors:
            file.close()

    def _hear(self) -> None:
        encoded, ancillary, _, _ = self._channel.recvmsg(LONGEST_MESSAGE, _ANCILLARY, socket.MSG_CMSG_CLOEXEC)
        message = json.loads(encoded) if encoded else {"status": None}
        if "status" in message:
            self.status = message["status"]
            self.has_lost_helper = self._is_sent and not encoded
            self._note_end()
            return
        for _, kind, data in ancillary:
            if kind == socket.SCM_RIGHTS:
                self.descriptors += [io.FileIO(number) for (number,) in _DESCRIPTOR.iter_unpack(data)]
            else:
                self.pid, _, _ = _CREDENTIALS.unpack(data)
        self._answer = message
        self._settled.set()

    def _note_end(self) -> None:
        if not self.ended.is_set():
            self._loop.remove_reader(self._channel)
            self._channel.close()
            self.ended.set()
            self._settled.set()


def error_in(message: Message) -> OSError:
    """Of the class that it had in the helper."""
    return OSError(message["errno"], message["error"].removeprefix(f"[Errno {message['errno']}] "))


async def until_ready(descriptor: int, *, to_write: bool = False) -> None:
    loop = asyncio.get_running_loop()
    watch, forget = (loop.add_writer, loop.remove_writer) if to_write else (loop.add_reader, loop.remove_reader)
    ready = asyncio.Event()
    watch(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        forget(descriptor)
