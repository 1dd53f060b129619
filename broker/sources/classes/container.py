"""`self.sandbox`. A plain method calls its methods, and an async one awaits them.

What the model's doing keeps from working raises `BadArguments`, and so never masks the episode.
"""

import asyncio
import contextlib
import functools
import shlex
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from typing import Any, Concatenate, ParamSpec

from broker.episodes import EpisodeFailed
from broker.sandbox.container.inside import HOSTS_ERRORS
from broker.sandbox.container.sandbox import File, SandboxLost
from broker.sandbox.output import as_text
from broker.sources.protocol import BadArguments
from broker.sources.terminal.hidden_tests import TEXT_REWARD, Tests, grade
from broker.sources.terminal.terminal import TESTS, Terminal, Work

Arguments = ParamSpec("Arguments")


def _from_anywhere(
    method: Callable[Concatenate["Container", Arguments], Coroutine[Any, Any, Any]],
) -> Callable[Concatenate["Container", Arguments], Any]:
    @functools.wraps(method)
    def call(container: "Container", /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Any:
        operation = container._in_turn(functools.partial(method, container, *arguments, **keywords))
        if threading.current_thread() is container._thread:
            return operation
        return asyncio.run_coroutine_threadsafe(operation, container._loop).result()

    return call


class Container:
    failure: EpisodeFailed | None = None
    """It masks the episode, even if the user's code has caught it."""
    extra = b""
    """For the verdict: the end of the last tests' output."""

    def __init__(self, terminal: Terminal, timeout: float) -> None:
        self._terminal = terminal
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._thread = threading.current_thread()
        self._turn = asyncio.Lock()

    @_from_anywhere
    async def bash(self, command: str) -> str:
        """Runs the model's command in its shell. Whatever that does comes back as text."""
        return await self._terminal.shell.run(command, self._timeout)

    @_from_anywhere
    async def run(self, command: str) -> str:
        """Runs a command of your own, which must succeed. Returns the end of its output."""
        status, output = await self._terminal.run(command, self._timeout)
        if status:
            raise BadArguments(f"{command!r:.200} ended with status {status}: {as_text(output)}")
        return as_text(output)

    @_from_anywhere
    async def read(self, path: str) -> str:
        return as_text(await asyncio.wait_for(self._terminal.sandbox.read(path), self._timeout))

    @_from_anywhere
    async def write(self, path: str, content: str | bytes) -> None:
        await asyncio.wait_for(self._terminal.sandbox.write(path, _as_bytes(content)), self._timeout)

    @_from_anywhere
    async def test(
        self, command: str, files: Mapping[str, str | bytes] | None = None, *, prints: str | None = None
    ) -> float:
        """1 if the command succeeds, or else 0. It runs on a copy of the model's files, with `files` in /tests.

        With `prints`, it must also print those words, which never enter a container.
        """
        run = f"bash -o pipefail -c {shlex.quote(command)}"
        script = f"if {run}; then echo 1 > {TEXT_REWARD}; else echo 0 > {TEXT_REWARD}; fi"
        if prints is not None:
            script = f"{run} > {TEXT_REWARD} || echo It failed. >> {TEXT_REWARD}"
        hidden = [File(f"{TESTS}/{name}", _as_bytes(content), 0o755) for name, content in (files or {}).items()]
        entry = File(f"{TESTS}/.run", script.encode(), 0o755)
        tests = Tests([*hidden, entry], self._timeout, entry=entry.path, expected=prints)
        async with self._terminal.work(is_final=False) as work:
            verdict = await grade(work, self._untouched, tests)
        self.extra = verdict.extra
        if verdict.failure:
            raise EpisodeFailed(verdict.failure.kind, verdict.failure.reason)
        return verdict.reward

    @contextlib.asynccontextmanager
    async def _untouched(self) -> AsyncIterator[Work]:
        async with Terminal(self._terminal.machine) as terminal, terminal.work(is_final=True) as work:
            yield work

    async def _in_turn(self, operation: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        try:
            async with self._turn:
                return await operation()
        except OSError as error:
            if error.errno not in HOSTS_ERRORS:
                raise BadArguments(str(error) or f"It took over {self._timeout:g} s.") from None
            self.failure = SandboxLost(f"the sandbox's host failed: {error}")
            raise self.failure from None
        except EpisodeFailed as failed:
            self.failure = failed
            raise


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content
