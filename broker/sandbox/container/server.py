"""An image's own command as a server, in a sandbox of its own."""

import asyncio
import contextlib

from broker.sandbox.container.engine import Engine
from broker.sandbox.container.image import Image
from broker.sandbox.container.sandbox import SandboxLost
from broker.sandbox.options import Limits
from broker.sandbox.output import Output
from broker.sandbox.resources import Resources
from broker.sandbox.server import PORT, ServerFailed


class ContainerServer:
    url: str

    def __init__(self) -> None:
        self._limit_passed = ""
        self._resources = Resources()

    async def start(self, engine: Engine, image: Image, variables: dict[str, str], limits: Limits) -> None:
        """Returns when it listens. Leaves nothing behind if it fails or is cancelled."""
        try:
            if not await self._start(engine, image, variables, limits):
                await self._job.answer()
                raise ServerFailed(f"as it started, {self.why_ended()}")
        except BaseException as error:
            await self.stop()
            if isinstance(error, SandboxLost | OSError):
                raise ServerFailed(f"the server could not be started: {error}") from None
            raise

    @property
    def ended(self) -> asyncio.Event:
        return self._job.ended

    def why_ended(self) -> str:
        if self._sandbox.failure or not self._job.ended.is_set():
            return self._sandbox.failure
        if self._job.has_lost_helper:
            return "the worker's engine ended"
        self._limit_passed = self._sandbox.take_limit_passed() or self._limit_passed
        if self._limit_passed:
            return f"the server ended after its sandbox had passed {self._limit_passed}"
        return f"the server ended with status {self._job.status}: {self._output.tail()}"

    async def put(self, folder: str, name: str, content: bytes) -> None:
        await self._sandbox.write(f"{folder}/{name}", content)

    async def stop(self) -> None:
        await self._resources.release()

    async def _start(self, engine: Engine, image: Image, variables: dict[str, str], limits: Limits) -> bool:
        if not image.command:
            raise ServerFailed("its image has no CMD or ENTRYPOINT")
        self._output = self._resources.enter_context(contextlib.closing(Output()))
        self._sandbox = await self._resources.enter_async_context(await engine.start(image, limits))
        with self._output.writing as output:
            running = self._sandbox.spawn(image.command, output, variables=variables)
            self._job = await self._resources.enter_async_context(running)
        self.url = f"http://{self._sandbox.reach(PORT)}"
        return await self._sandbox.until_listening(PORT, self._job.ended)
