"""Starts an image's server for each episode: as a fork of a template that has imported its libraries, or afresh.

Either way an episode has its own files, processes and network, and the image's own modules run anew in it.
"""

import asyncio
import contextlib
import getopt
import os
import weakref
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from broker.console import hash_seed
from broker.episodes import BrokerError
from broker.sandbox.fork import base
from broker.sandbox.fork.follow import Image
from broker.sandbox.fork.inside.command import Command
from broker.sandbox.fork.inside.plan import HOME, Plan
from broker.sandbox.fork.server import ForkedServer, TemplateEnded
from broker.sandbox.fork.trial import try_out
from broker.sandbox.helper import Helper, error_in
from broker.sandbox.host import refusal
from broker.sandbox.server import ServerFailed

_BASE_VARIABLES = {**base.VARIABLES, "HOME": HOME, "LANG": "C.UTF-8", **hash_seed.VARIABLES}
"""Forks share their template's hash seed, and a task must be the same problem under every worker's template."""
_LAUNCH = (
    f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
    "from sandbox.fork.inside.launch import main; main()"
)


class Template:
    def __init__(self, image: Image, plan: Plan, scratch: Path) -> None:
        self._image = image  # which stays in the cache for as long as it is held
        self.afresh = ""
        """Why each episode starts a new interpreter. Empty when episodes are forks."""
        self._plan = plan
        self._scratch = scratch
        self._process = Helper()
        self._replacing = asyncio.Lock()
        self._is_closed = False
        self._servers: weakref.WeakSet[ForkedServer] = weakref.WeakSet()

    async def start(self) -> ForkedServer:
        """Returns once the server accepts connections. Raises `ServerFailed` if it ends first."""
        try:
            return await self._start()
        except TemplateEnded:
            return await self._start()

    async def _start(self) -> ForkedServer:
        try:
            server = ForkedServer(await self._running())
            await server.start()
        except (BrokerError, OSError) as error:
            raise ServerFailed(f"the server could not be started: {error}") from error
        self._servers.add(server)
        return server

    async def _open(self) -> None:
        found = await try_out(await self._running())
        if found.has_called_out:  # a library may be what does, and a template has no network
            self.afresh = "it calls out as it starts"
        self._plan = self._plan._replace(
            modules=found.modules, final_variables=found.variables, is_warm=not self.afresh
        )
        await self._process.close()
        await self._running()

    async def _running(self) -> Helper:
        """Starts one if there is none, or if it has died."""
        async with self._replacing:
            if self._is_closed:
                raise ServerFailed("the server could not be started: its template is closed")
            while not self._process.takes_requests:
                await self._process.close()
                self._process = Helper()
                try:
                    await self._start_process()
                except BaseException:
                    await self._process.close()
                    raise
            return self._process

    async def _start_process(self) -> None:
        """One that finds that it cannot be forked safely is closed again."""
        mount_point = self._scratch / "root"
        mount_point.mkdir(parents=True, exist_ok=True)
        command = [self._plan.python, "-ISB", "-Xutf8", "-c", _LAUNCH]
        match await self._process.start(command, self._plan.dump(), mount_point, {}):
            case {"hazard": ""}:
                return
            case {"hazard": hazard}:
                self.afresh = hazard
            case {"ending": output} if self._plan.is_warm:
                self.afresh = f"importing its libraries without it ends the interpreter ({output})"
            case {"ending": output}:
                raise BrokerError(f"the image's Python ended as it started ({output}). Fix its Dockerfile.")
            case failure:
                raise refusal(error_in(failure))
        self._plan = self._plan._replace(is_warm=False)
        await self._process.close()

    async def _close(self) -> None:
        self._is_closed = True
        servers = list(self._servers)
        async with self._replacing:
            await self._process.close()
        for server in servers:
            await server.stop()


@contextlib.asynccontextmanager
async def open_template(
    image: Image, variables: Mapping[str, str], scratch: Path, barred: list[str] | None = None
) -> AsyncIterator[Template]:
    """`variables` go to every episode, on top of the image's. `barred` is from `barred_addresses`.

    Raises `BrokerError` if this host forbids the separation, or if the server cannot start. Leaving ends every episode.
    """
    template = Template(image, _plan(image, variables, barred), scratch)
    try:
        await template._open()
        yield template
    finally:
        await template._close()


def _plan(image: Image, variables: Mapping[str, str], barred: list[str] | None) -> Plan:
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
        barred=barred,
    )
