"""A bash that is kept between commands, and replaced when a command has ended it or made it hang.

It reads each command from a socket, and reports there when it wants the next: the status, its own process id, the
newest process's id, and a script that gives another shell its directory and exported variables.
"""

import asyncio
import contextlib
import re
import socket
from typing import NamedTuple

from broker.episodes import MIB
from broker.sandbox.container.inside import HOSTS_ERRORS
from broker.sandbox.container.sandbox import Sandbox
from broker.sandbox.output import Output

_SHOWN_BYTES = 8000
"""Of a long output's start, and of its end."""
_LONGEST_REPORT = MIB
_SWEEP_TIMEOUT = 5.0

# On one line, so that errors count lines from the command's first. With -m, each job is a process group of its own.
_DRIVER = r"""
exec 254<&0 253>&1 </dev/null;
set -m;
while {
    builtin printf '%s %s ' "$?" "$$";
    IFS= builtin read -r __line </proc/loadavg;
    builtin printf '%s\ncd -- %q\n' "${__line##* }" "${PWD-}";
    builtin export -n __line;
    builtin export -p;
    builtin printf '\0';
    IFS= builtin read -r -d '' -u 254 __line;
} >&254 2>/dev/null; do
    builtin eval -- "$__line" </dev/null >&253 2>&1 253>&- 254>&-;
done
""".replace("\n", " ")
_REPORT = re.compile(rb"(\d{1,3}) (\d{1,9}) (\d{1,9})\n(.*)\0", re.DOTALL)
_NEW_SHELL = "The next command gets a new shell, with the same directory and exported variables."


class ShellEnded(Exception):
    """The message says how, for the model."""


class _Report(NamedTuple):
    status: int
    shell: int
    newest: int
    state: bytes


class _Process:
    """One bash."""

    last: _Report | None = None

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._resources = contextlib.AsyncExitStack()

    async def start(self, output: Output, user: str | None, folder: str | None) -> None:
        """Close it in any case."""
        ours, theirs = socket.socketpair()
        self._resources.enter_context(ours)
        with theirs:
            spawning = self._sandbox.spawn(["bash", "-c", _DRIVER], output.writing, theirs, user=user, folder=folder)
            self._job = await self._resources.enter_async_context(spawning)
        self._reader, self._writer = await asyncio.open_connection(sock=ours, limit=_LONGEST_REPORT)
        self._resources.callback(self._writer.transport.abort)
        # Its end closes the socket only if no job of its own has a copy.
        ending = asyncio.create_task(self._job.ended.wait())
        ending.add_done_callback(lambda _: self._writer.transport.abort())
        await self._hear()

    @property
    def has_ended(self) -> bool:
        return self._job.ended.is_set()

    async def run(self, command: bytes) -> int:
        self._writer.write(command + b"\0")
        return (await self._hear()).status

    async def kill(self) -> None:
        self._job.kill()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._job.ended.wait(), _SWEEP_TIMEOUT)

    async def close(self) -> None:
        await self._resources.aclose()

    async def _hear(self) -> _Report:
        try:
            found = _REPORT.fullmatch(await self._reader.readuntil(b"\0"))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise ShellEnded(f"The shell ended with status {await self._status()}.") from None
        except asyncio.LimitOverrunError:
            found = None
        if not found:
            raise ShellEnded("The shell was ended, since it no longer answered as one.")
        self.last = _Report(int(found[1]), int(found[2]), int(found[3]), found[4])
        return self.last

    async def _status(self) -> int:
        try:
            status = await self._sandbox.status_of(self._job)
        except OSError as error:
            if error.errno in HOSTS_ERRORS:
                raise
            raise ShellEnded(f"No shell can be started: {error.strerror}.") from None
        return status if status >= 0 else 128 - status


class Shell:
    """Background jobs outlive it, and what they print is shown with the next command's output."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._output = Output(_SHOWN_BYTES)
        self._user: str | None = None
        self._process: _Process | None = None
        self._state = b""
        """Of the last shell that was lost."""

    async def start(self, user: str | None) -> None:
        """Ahead of the first command, which would otherwise do so. Raises `ShellEnded`."""
        await self._running(user)

    async def run(self, command: str, timeout: float, user: str | None = None) -> str:
        """What it printed, and then in brackets whatever else the model should know."""
        if "\0" in command:
            return "[The command was not run, since it holds a NUL character.]"
        try:
            async with asyncio.timeout(timeout):
                status = await (await self._running(user)).run(command.encode(errors="replace"))
            ending = f"Exit status {status}." if status else ""
        except ShellEnded as ended:
            await self.stop()
            ending = f"{ended} {_NEW_SHELL}"
        except TimeoutError:
            await self._kill_command()
            ending = f"The command was killed after {timeout:g} s. Run long ones in the background. {_NEW_SHELL}"
        limit = self._sandbox.take_limit_passed()
        notes = [limit and f"A process was killed, since the container passed {limit}.", ending]
        lines = [self._output.take().removesuffix("\n"), *(f"[{note}]" for note in notes if note)]
        return "\n".join(filter(None, lines)) or "[No output.]"

    async def finish(self) -> None:
        """As `stop`, but returns when bash is gone, so that it is not taken for something that the model left."""
        if self._process and self._process.last:
            await self._process.kill()
        await self.stop()

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            self._state = process.last.state if process.last else self._state
            await process.close()

    async def close(self) -> None:
        await self.stop()
        self._output.close()

    async def _running(self, user: str | None) -> _Process:
        if user == self._user and self._process and self._process.last and not self._process.has_ended:
            return self._process
        await self.stop()
        if user != self._user:
            self._user = user
            self._state = b""
        self._process = process = _Process(self._sandbox)
        await process.start(self._output, user, "/" if self._state else None)  # a command may remove any other
        if self._state:
            await process.run(b"{ %s\n} 2>/dev/null" % self._state)
        return process

    async def _kill_command(self) -> None:
        """With all that it has started, but not the jobs of earlier commands."""
        last = self._process and self._process.last
        await self.stop()
        if last:
            with contextlib.suppress(TimeoutError, InterruptedError):  # its processes may stop ours
                await asyncio.wait_for(self._sandbox.end_groups(last.shell, last.newest), _SWEEP_TIMEOUT)
        self._sandbox.raise_if_lost()
