"""Starts an image's server for each episode: as a fork of a template that has imported its libraries, or afresh.

Either way an episode has its own files, processes and ports, and the image's own modules run anew in it.
"""

import asyncio
import contextlib
import getopt
import os
import weakref
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from broker.episodes import BrokerError
from broker.fork.image import Image
from broker.fork.inside.command import Command
from broker.fork.inside.plan import HOME, Plan
from broker.fork.process import TemplateProcess
from broker.fork.server import Server, ServerFailed, TemplateEnded
from broker.fork.trial import try_out

__all__ = ["Server", "ServerFailed", "Template", "open_template"]

_BASE_VARIABLES = {
    "PATH": "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": HOME,
    "LANG": "C.UTF-8",
}


class Template:
    def __init__(self, plan: Plan, scratch: Path) -> None:
        self.afresh = ""
        """Why each episode starts a new interpreter. Empty when episodes are forks."""
        self._plan = plan
        self._scratch = scratch
        self._process: TemplateProcess | None = None
        self._replacing = asyncio.Lock()
        self._is_closed = False
        self._servers: weakref.WeakSet[Server] = weakref.WeakSet()

    async def start(self) -> Server:
        """Returns once the server accepts connections. Raises `ServerFailed` if it ends first."""
        try:
            return await self._start()
        except TemplateEnded:
            return await self._start()

    async def _start(self) -> Server:
        try:
            server = Server(await self._running())
            await server.start()
        except (BrokerError, OSError) as error:
            raise ServerFailed(f"the server could not be started: {error}") from error
        self._servers.add(server)
        return server

    async def _open(self, afresh: bool) -> None:
        tried = await try_out(await self._running(), self._plan)
        self._plan = tried._replace(is_warm=not afresh)
        self.afresh = "it was asked for" if afresh else ""
        await self._end_process()
        await self._running()

    async def _running(self) -> TemplateProcess:
        """Starts one if there is none, or if it has died."""
        async with self._replacing:
            if self._is_closed:
                raise ServerFailed("the server could not be started: its template is closed")
            while self._process is None or self._process.has_ended:
                await self._end_process()
                process = TemplateProcess()
                await process.start(self._plan, self._scratch)
                self._process = process
                if process.hazard:
                    self.afresh = process.hazard
                    self._plan = self._plan._replace(is_warm=False)
                    await self._end_process()
            return self._process

    async def _close(self) -> None:
        self._is_closed = True
        servers = list(self._servers)
        async with self._replacing:
            await self._end_process()
        for server in servers:
            await server.stop()

    async def _end_process(self) -> None:
        process = self._process
        self._process = None
        if process:
            await process.close()


@contextlib.asynccontextmanager
async def open_template(
    image: Image, variables: Mapping[str, str], scratch: Path, *, afresh: bool = False
) -> AsyncIterator[Template]:
    """`variables` go to every episode, on top of the image's. `afresh` forces a new interpreter for each.

    Raises `BrokerError` if this host forbids the separation, or if the server cannot start. Leaving ends every episode.
    """
    template = Template(_plan(image, variables), scratch)
    try:
        await template._open(afresh)
        yield template
    finally:
        await template._close()


def _plan(image: Image, variables: Mapping[str, str]) -> Plan:
    try:
        Command(list(image.arguments))
    except getopt.GetoptError as error:
        command = " ".join(["python", *image.arguments])
        raise BrokerError(f"`{command}` cannot be run: {error}. Use `python FILE` or `python -m MODULE`.") from None
    python = os.path.abspath(image.python)
    if not os.access(python, os.X_OK):
        raise BrokerError(f"the image's Python, {python}, cannot be run. Remove the image, so that it is built again.")
    merged = {**_BASE_VARIABLES, **image.variables, **variables}
    merged["PATH"] = f"{os.path.dirname(python)}:{merged['PATH']}"
    return Plan(
        files=os.path.abspath(image.files),
        python=python,
        workdir=image.workdir,
        variables=merged,
        arguments=list(image.arguments),
        control=-1,
        modules={},
        final_variables={},
        is_warm=False,
    )
