"""One forked server, as the worker sees it."""

import asyncio
import contextlib
import os
from collections.abc import Sequence

from broker.sandbox.helper import Helper, Job
from broker.sandbox.output import Output
from broker.sandbox.ports import Ports
from broker.sandbox.resources import Resources
from broker.sandbox.server import PORT, ServerFailed
from broker.sandbox.uplink import Uplink


class TemplateEnded(ServerFailed):
    """Through no fault of the server's, so another template may start it."""


class ForkedServer:
    url: str
    pid: int
    """As the worker sees it."""

    def __init__(self, template: Helper) -> None:
        self._template = template
        self._uplink: Uplink | None = None
        self._failure = ""
        self._resources = Resources()

    @property
    def has_called_out(self) -> bool:
        return self._uplink is not None and self._uplink.is_used

    async def start(self, trial: Sequence[int] = ()) -> None:
        """Returns when it listens. Leaves nothing behind if it fails or is cancelled."""
        try:
            if not await self._start(trial):
                if self._job.has_lost_helper:
                    raise TemplateEnded("the process that forks the servers ended while this one started")
                raise ServerFailed(f"as it started, {self.why_ended()}")
        except BaseException:
            await self.stop()
            raise

    @property
    def ended(self) -> asyncio.Event:
        return self._job.ended

    def why_ended(self) -> str:
        if self._failure or not self._job.ended.is_set():
            return self._failure
        if self._job.has_lost_helper:
            return "the worker's template ended"
        return f"the server ended with status {self._job.status}: {self.last_output()}"

    def last_output(self) -> str:
        return self._output.tail()

    async def put(self, folder: str, name: str, content: bytes) -> None:
        await asyncio.to_thread(_put, f"/proc/{self.pid}/root/{folder}", name, content)

    async def stop(self) -> None:
        await self._resources.release()

    async def _start(self, trial: Sequence[int]) -> bool:
        self._output = self._resources.enter_context(contextlib.closing(Output()))
        self._job = self._resources.enter_context(contextlib.closing(Job()))
        self._resources.push_async_callback(self._kill)
        with self._output.writing as output:
            await self._job.start(self._template, {"do": "serve"}, [output.fileno(), *trial])
        if not await self._job.answer():
            return False
        self.pid = self._job.pid
        network, *taps = self._job.descriptors
        for tap in taps:
            self._uplink = Uplink(tap, self.pid, self._fail)
            self._resources.push_async_callback(self._uplink.close)
        ports = Ports(self._template, network.fileno())
        self._resources.push_async_callback(ports.close)
        self.url = f"http://{ports.reach(PORT)}"
        return await ports.until_listening(PORT, self._job.ended)

    def _fail(self, cause: str) -> None:
        self._failure = self.why_ended() or cause
        self._job.kill()

    async def _kill(self) -> None:
        self._job.kill()
        await self._job.ended.wait()
        if self._job.has_lost_helper:
            await self._template.wait()


def _put(folder: str, name: str, content: bytes) -> None:
    if not os.path.lexists(folder):
        os.mkdir(folder)
    opened = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        with open(name, "wb", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW, dir_fd=opened)) as file:
            file.write(content)
    finally:
        os.close(opened)
