"""One sandbox, as the worker sees it: run a command, read and write files, reach a port, end."""

import asyncio
import contextlib
import errno
import io
import marshal
import os
import re
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from broker.episodes import MIB, EpisodeFailed, Kind
from broker.sandbox.container.image import Image
from broker.sandbox.container.inside import PASSED
from broker.sandbox.helper import Helper, Job, Message, until_ready
from broker.sandbox.linux import kernel
from broker.sandbox.options import Limits
from broker.sandbox.output import Output
from broker.sandbox.ports import Ports
from broker.sandbox.resources import Resources
from broker.sandbox.uplink import Uplink

KEPT_OUTPUT = MIB
LARGEST_FILE = 64 * MIB
_UNSAYABLE = re.compile("[\0\ud800-\udfff]")


class SandboxLost(EpisodeFailed):
    """It could not start, or has ended, which is the host's doing and never a command's."""

    def __init__(self, reason: str) -> None:
        super().__init__(Kind.LOST, reason)


class File(NamedTuple):
    path: str
    content: bytes | Path | None
    """A path is the host's. None stands for a file that is to be removed."""
    mode: int = 0o644


class Result(NamedTuple):
    status: int
    """Negative for the signal that killed the command."""
    output: bytes
    """The last `KEPT_OUTPUT` bytes of both streams."""


class Sandbox:
    """A method raises `OSError` for what is wrong with its arguments or the sandbox's files, or else `SandboxLost`."""

    _init: io.FileIO

    def __init__(self, engine: Helper, folder: Path, image: Image, limits: Limits, has_several_users: bool) -> None:
        self.image = image
        self.failure = ""
        """Why we have had to end it."""
        self._engine = engine
        self._folder = folder
        self._limits = limits
        self._has_several_users = has_several_users
        self._resources = Resources()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def run(
        self,
        command: Sequence[str],
        *,
        user: str | None = None,
        folder: str | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> Result:
        """Returns when the command has ended. What it has left running lives on, but has lost that output.

        Cancelling kills its process group.
        """
        with contextlib.closing(Output(KEPT_OUTPUT)) as output:
            async with self.spawn(command, output.writing, user=user, folder=folder, variables=variables) as job:
                output.writing.close()
                return Result(await self.status_of(job), output.end())

    async def status_of(self, job: Job) -> int:
        """Waits for the end of a command that was spawned."""
        await job.ended.wait()
        await self._answer_of(job)
        assert job.status is not None
        return job.status

    @contextlib.asynccontextmanager
    async def spawn(
        self,
        command: Sequence[str],
        output: io.FileIO,
        stdin: socket.socket | io.FileIO | None = None,
        *,
        user: str | None = None,
        folder: str | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> AsyncIterator[Job]:
        """Runs the command for at most the length of the block. What is not given is as the image has it."""
        variables = {**self.image.variables, **(variables or {})}
        _check_words(*command, *variables, *variables.values(), folder or "")
        message = {
            "do": "run",
            "command": list(command),
            "user": self.image.user if user is None else user,
            "folder": folder or self.image.workdir,
            "variables": variables,
            "has_several_users": self._has_several_users,
            "processes": self._limits.sandbox_processes,
            "disk": self._limits.sandbox_disk * MIB,
        }
        with contextlib.closing(Job()) as job:
            with open(os.devnull, "rb") as nothing:
                await self._ask(job, message, (stdin or nothing).fileno(), output.fileno())
            yield job

    async def read(self, path: str) -> bytes:
        """As its root. A path is from the image's WORKDIR, and a link leads only to the sandbox's own files."""
        async with self._open(path, to_write=False) as file:
            content = await asyncio.to_thread(_read_and_close, os.dup(file.fileno()))
        if len(content) > LARGEST_FILE:
            raise OSError(errno.EFBIG, f"File is over {LARGEST_FILE // MIB} MiB", path)
        return content

    async def write(self, path: str, content: bytes) -> None:
        """As for `read`. It makes the folders that are missing."""
        async with self._open(path, to_write=True) as file:
            await asyncio.to_thread(_write_and_close, os.dup(file.fileno()), content)

    async def put(self, files: Sequence[File]) -> None:
        """As its root, each in place of any other. Paths are from the image's WORKDIR."""
        _check_words(*(file.path for file in files))
        with tempfile.TemporaryFile(dir=self._folder.parent) as listed:
            await asyncio.to_thread(_list_and_close, os.dup(listed.fileno()), self.image.workdir, files)
            await self._do({"do": "put"}, listed.fileno())

    async def end_groups(self, session: int, after: int) -> None:
        """Kills the process groups of a session that are newer than a process. Both ids are as it sees them."""
        await self._do({"do": "end_groups", "session": session, "after": after})

    async def copy_changes(self, name: str, without: Sequence[str]) -> None:
        """For `Engine.image_of`."""
        await self._do({"do": "copy", "of": self._folder.name, "name": name, "without": list(without)})

    def is_idle(self) -> bool:
        """It is sure that nothing runs in it but its process 1."""
        try:
            return sum(map(str.isdigit, os.listdir(f"/proc/{_pid_of(self._init)}/root/proc"))) == 1
        except OSError:  # it may have closed its root to an ordinary user
            self.raise_if_lost()
            return False

    def raise_if_lost(self) -> None:
        if self._resources.is_released or self.failure or _has_ended(self._init):
            raise SandboxLost(self.failure or "the sandbox has ended")

    def reach(self, port: int) -> str:
        """An address on the host's loopback, as HOST:PORT, that leads to this port of the sandbox's."""
        return self._ports.reach(port)

    async def until_listening(self, port: int, ended: asyncio.Event) -> bool:
        """Returns False if `ended` comes first."""
        return await self._ports.until_listening(port, ended)

    def take_limit_passed(self) -> str:
        """The limit for which a process has been killed since the last call, in words, or "" if none was."""
        try:
            limit = (self._folder / PASSED).read_text()
            (self._folder / PASSED).unlink()
        except FileNotFoundError:
            return ""
        most = self._limits.sandbox_memory if limit == "memory" else self._limits.sandbox_disk
        return limit and f"its limit of {most:,} MiB of {limit}"

    async def close(self) -> None:
        """Returns when its processes and files are gone. If it is cancelled, they go a moment later."""
        await self._resources.release()

    async def begin(
        self, init: str, way_out: Self | list[str] | None, empty: Sequence[str], remove: Callable[[], Awaitable[None]]
    ) -> None:
        """For `Engine.start`. `way_out` is another's network, or the barred addresses, or None for all."""
        shared = [way_out._init.fileno()] if isinstance(way_out, Sandbox) else []
        self._resources.push_async_callback(remove)
        self._job = self._resources.enter_context(contextlib.closing(Job()))
        self._resources.push_async_callback(self._end)
        message = {
            "do": "start",
            "name": self._folder.name,
            "layers": list(map(str, self.image.layers)),
            "init": init,
            "barred": None if shared else way_out,
            "empty": list(empty),
            "with_etc": not self.image.is_copy,
            "memory": self._limits.sandbox_memory * MIB,
            "disk": self._limits.sandbox_disk * MIB,
        }
        await self._job.start(self._engine, message, shared)
        if not await self._job.answer():
            raise OSError("the engine ended")
        self._init, self._users, *taps = self._job.descriptors
        for tap in taps:
            self._resources.push_async_callback(Uplink(tap, _pid_of(self._init), self._fail).close)
        self._ports = Ports(self._engine, self._init.fileno())
        self._resources.push_async_callback(self._ports.close)

    async def _ask(self, job: Job, message: Message, *descriptors: int) -> None:
        if self._resources.is_released:
            raise SandboxLost("the sandbox is closed")
        await job.start(self._engine, message, [self._init.fileno(), self._users.fileno(), *descriptors])

    async def _answer_of(self, job: Job) -> bool:
        try:
            return await job.answer()
        finally:
            self.raise_if_lost()
            if job.has_lost_helper:
                raise SandboxLost("the sandbox has ended")

    async def _do(self, message: Message, *descriptors: int) -> None:
        with contextlib.closing(Job()) as job:
            await self._ask(job, message, *descriptors)
            if await self.status_of(job):
                raise InterruptedError(errno.EINTR, "A process of the sandbox stopped the work on it")

    @contextlib.asynccontextmanager
    async def _open(self, path: str, *, to_write: bool) -> AsyncIterator[io.FileIO]:
        _check_words(path)
        with contextlib.closing(Job()) as job:
            await self._ask(job, {"do": "open", "path": os.path.join(self.image.workdir, path), "to_write": to_write})
            if not await self._answer_of(job):
                raise InterruptedError(errno.EINTR, "A process of the sandbox stopped its opening", path)
            yield job.descriptors[0]

    def _fail(self, cause: str) -> None:
        self.failure = cause
        _kill(self._init)

    async def _end(self) -> None:
        """A start that was given up is left to finish, so that there is a whole sandbox to end."""
        await self._job.ended.wait()
        for init in self._job.descriptors[:1]:
            _kill(init)
            await until_ready(init.fileno())


def _check_words(*words: str) -> None:
    if any(map(_UNSAYABLE.search, words)):
        raise OSError(errno.EINVAL, "A command, variable or path cannot hold a NUL or half a character")


def _kill(process: io.FileIO) -> None:
    with contextlib.suppress(ProcessLookupError):
        kernel.kill_process(process.fileno())


def _pid_of(process: io.FileIO) -> int:
    found = re.search(r"^Pid:\s*(\S+)", Path(f"/proc/self/fdinfo/{process.fileno()}").read_text(), re.MULTILINE)
    assert found
    return int(found[1])


def _has_ended(init: io.FileIO) -> bool:
    """True from when it begins to: its end kills the commands first, and is reported only after theirs."""
    return not os.path.lexists(f"/proc/{_pid_of(init)}/net/dev")


def _read_and_close(descriptor: int) -> bytes:
    with open(descriptor, "rb") as file:
        return file.read(LARGEST_FILE + 1)


def _write_and_close(descriptor: int, content: bytes) -> None:
    with open(descriptor, "wb") as file:
        file.write(content)


def _list_and_close(descriptor: int, folder: str, files: Sequence[File]) -> None:
    with open(descriptor, "wb") as listed:
        for path, content, mode in files:
            read = content.read_bytes() if isinstance(content, Path) else content
            marshal.dump((os.path.join(folder, path), read, mode), listed)
        listed.seek(0)
