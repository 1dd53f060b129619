"""A template's process, as the worker sees it. When it ends, so does every episode that it forked."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Sequence
from pathlib import Path

from broker.episodes import BrokerError
from broker.fork.inside.plan import Plan
from broker.fork.output import Output
from broker.fork.refusal import refusal

_LAUNCH = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); from inside.launch import main; main()"
_EXIT_GRACE = 5.0


class TemplateProcess:
    hazard: str
    """Why it cannot be forked safely, if it cannot. It then takes no requests."""

    def __init__(self) -> None:
        self._sending = asyncio.Lock()
        self._resources = contextlib.AsyncExitStack()

    async def start(self, plan: Plan, scratch: Path) -> None:
        """Returns when it has made its imports. Leaves nothing behind if it fails or is cancelled."""
        try:
            await self._spawn(plan, scratch)
            answer = await asyncio.get_running_loop().sock_recv(self._control, 65536)
            if not answer:
                raise BrokerError(
                    f"the image's Python ended as it started ({self._output.tail()}). Fix its Dockerfile."
                )
            report = json.loads(answer)
            if "error" in report:
                raise refusal(report["errno"], report["error"])
            self.hazard = report["hazard"]
        except BaseException:
            await self.close()
            raise

    @property
    def has_ended(self) -> bool:
        return self._process.returncode is not None

    async def request(self, port: int, descriptors: Sequence[int]) -> None:
        """Asks for an episode. If the template has ended, the descriptors go nowhere, which is the caller's answer."""
        async with self._sending:
            while not self.has_ended:
                try:
                    socket.send_fds(self._control, [b"%d" % port], descriptors)
                except BlockingIOError:
                    await self._writable()
                except ConnectionError:
                    return
                else:
                    return

    async def close_if_ending(self) -> None:
        await self.close()

    async def close(self) -> None:
        await self._resources.aclose()

    async def _spawn(self, plan: Plan, scratch: Path) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        self._resources.enter_context(self._control)
        self._output = self._resources.enter_context(contextlib.closing(Output()))
        with theirs, open(self._output.writing, "wb", buffering=0) as output:
            plan = plan._replace(control=theirs.fileno())
            self._process = await asyncio.create_subprocess_exec(
                *(plan.python, "-ISB", "-Xutf8", "-c", _LAUNCH),
                stdin=asyncio.subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[plan.control],
                cwd=scratch,
                env={},
                start_new_session=True,
            )
        self._resources.push_async_callback(self._end)
        assert self._process.stdin
        self._process.stdin.write(plan.dump().encode())
        self._process.stdin.close()

    async def _end(self) -> None:
        """Left to end by itself, the process outlasts every episode. Killed, it takes them with it a moment later."""
        self._control.shutdown(socket.SHUT_RDWR)
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), _EXIT_GRACE)
        finally:
            if not self.has_ended:
                self._process.kill()
        await self._process.wait()

    async def _writable(self) -> None:
        loop = asyncio.get_running_loop()
        writable = asyncio.Event()
        loop.add_writer(self._control, writable.set)
        try:
            await writable.wait()
        finally:
            loop.remove_writer(self._control)
