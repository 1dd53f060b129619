"""The model's container: its shell, what else runs there, and its files as the tests will get them."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Self

from broker.episodes import EpisodeFailed, Kind
from broker.sandbox.container.engine import Engine
from broker.sandbox.container.image import Image
from broker.sandbox.container.inside import HOSTS_ERRORS
from broker.sandbox.container.sandbox import Result, Sandbox
from broker.sandbox.options import Limits
from broker.sandbox.output import Output
from broker.sandbox.resources import Resources
from broker.sources.terminal.shell import Shell, ShellEnded

TESTS = "/tests"
REWARDS = "/logs/verifier"
_LOGS = ("/logs/agent", "/logs/artifacts", REWARDS)
_IDLE = ("sh", "-c", "sleep infinity")
"""What Harbor gives an image's ENTRYPOINT to run."""
_FAILED = 126


@dataclass(frozen=True)
class Machine:
    """What a container is started from."""

    engine: Engine
    image: Image
    limits: Limits
    has_network: bool = True


@dataclass(frozen=True)
class Work:
    """A container's files at the end of a turn."""

    machine: Machine
    servers: Sandbox | None
    """The container, if anything still runs in it."""


class Terminal:
    sandbox: Sandbox
    shell: Shell

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._resources = Resources()

    async def __aenter__(self) -> Self:
        machine = self.machine
        try:
            starting = machine.engine.start(machine.image, machine.limits, network=machine.has_network, empty=_LOGS)
            self.sandbox = await self._resources.enter_async_context(await starting)
            self.shell = Shell(self.sandbox)
            self._resources.push_async_callback(self.shell.close)
            if machine.image.entrypoint:
                entrypoint = self.sandbox.spawn([*machine.image.entrypoint, *_IDLE], self._log.writing)
                await self._resources.enter_async_context(entrypoint)
        except BaseException:
            await self._resources.release()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._resources.release()

    async def require_shell(self, user: str | None) -> None:
        """For a container that no model has touched."""
        try:
            await self.shell.start(user)
        except ShellEnded as ended:
            raise EpisodeFailed(Kind.DEPLOY_FAILED, f"its image needs bash, and its user. {ended}") from None

    async def run(
        self, script: str, timeout: float, user: str | None = None, variables: Mapping[str, str] | None = None
    ) -> Result:
        """Apart from the model's shell. What it starts lives on. A timeout, or no way to run it, is a failure."""
        self._log.take()
        spawning = self.sandbox.spawn(["bash", "-c", script], self._log.writing, user=user, variables=variables)
        try:
            async with asyncio.timeout(timeout), spawning as job:
                return Result(await self.sandbox.status_of(job), self._log.end())
        except OSError as error:
            return Result(_FAILED, self._log.end() + b"\n" + why_unfinished(error, timeout).encode())

    @contextlib.asynccontextmanager
    async def work(self, *, is_final: bool) -> AsyncIterator[Work]:
        """Final work ends the shell, and the container too unless something runs in it."""
        if is_final:
            await self.shell.finish()
        machine = self.machine
        async with machine.engine.image_of(self.sandbox, without=[TESTS.lstrip("/")]) as image:
            servers = None if self.sandbox.is_idle() else self.sandbox
            if is_final and not servers:
                await self._resources.release()  # and so each file has as many links as it had
            yield Work(Machine(machine.engine, image, machine.limits, machine.has_network), servers)
            if servers:
                servers.raise_if_lost()

    @functools.cached_property
    def _log(self) -> Output:
        return self._resources.enter_context(contextlib.closing(Output()))


def why_unfinished(error: OSError, timeout: float) -> str:
    """In brackets, to follow a script's output. Raises an error that is the host's."""
    if error.errno in HOSTS_ERRORS:
        raise error
    return f"[Killed after {timeout:g} s.]" if isinstance(error, TimeoutError) else f"[It could not be run: {error}.]"
