"""Starts an image's server for each episode: as a fork of a template that has imported its libraries, or afresh.

Either way an episode has its own files, processes and ports, and the image's own modules run anew in it.
"""

import asyncio
import contextlib
import getopt
import os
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
        self._launching = asyncio.Lock()

    async def start(self) -> Server:
        """Returns once the server accepts connections. Raises `ServerFailed` if it ends first."""
        try:
            return await self._start()
        except TemplateEnded:
            return await self._start()

    async def _start(self) -> Server:
        server = Server(await self._running())
        await server.start()
        return server

    async def _open(self, afresh: bool) -> None:
        tried = await try_out(await self._running(), self._plan)
        if afresh:
            self.afresh = "it was asked for"
            return
        await self._close()
        self._plan = tried
        await self._running()

    async def _running(self) -> TemplateProcess:
        async with self._launching:
            while self._process is None or self._process.has_ended:
                await self._close()
                process = TemplateProcess()
                await process.start(self._plan, self._scratch)
                self._process = process
                if process.hazard:
                    self.afresh = process.hazard
                    self._plan = self._plan._replace(modules={})
                    await self._close()
            return self._process

    async def _close(self) -> None:
        if self._process:
            await self._process.close()


@contextlib.asynccontextmanager
async def open_template(
    image: Image, variables: Mapping[str, str], scratch: Path, *, afresh: bool = False
) -> AsyncIterator[Template]:
    """`variables` go to every episode, on top of the image's. `afresh` forces a new interpreter for each.

    Raises `BrokerError` if this host forbids the separation, or if the server cannot start. Leaving ends every episode.
    """
    scratch.mkdir(parents=True, exist_ok=True)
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
    )
