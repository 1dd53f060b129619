"""A template's process, as the worker sees it. When it ends, so does every episode that it forked.

The kernel kills it when the thread that started it ends, which is that of the worker's event loop.
"""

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
_LONGEST_ANSWER = 65536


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
            answer = await asyncio.get_running_loop().sock_recv(self._control, _LONGEST_ANSWER)
            self.hazard = self._hazard_in(answer, plan)
        except BaseException:
            await self.close()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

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

    async def wait(self) -> None:
        await self._process.wait()

    async def close(self) -> None:
        await self._resources.aclose()

    def _hazard_in(self, answer: bytes, plan: Plan) -> str:
        if answer:
            report = json.loads(answer)
            if "error" in report:
                raise refusal(report["errno"], report["error"])
            return str(report["hazard"])
        if plan.is_warm:
            return f"importing its libraries without it ends the interpreter ({self._output.tail()})"
        raise BrokerError(f"the image's Python ended as it started ({self._output.tail()}). Fix its Dockerfile.")

    async def _spawn(self, plan: Plan, scratch: Path) -> None:
        mount_point = scratch / "root"
        mount_point.mkdir(parents=True, exist_ok=True)
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._resources.enter_context(self._control)
            self._control.setblocking(False)
            self._output = self._resources.enter_context(contextlib.closing(Output()))
            plan = plan._replace(control=theirs.fileno())
            with self._output.writing as output:
                self._process = await asyncio.create_subprocess_exec(
                    *(plan.python, "-ISB", "-Xutf8", "-c", _LAUNCH),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    pass_fds=[plan.control],
                    cwd=mount_point,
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
                await asyncio.wait_for(self.wait(), _EXIT_GRACE)
        finally:
            if not self.has_ended:
                self._process.kill()
        async with self._sending:  # so that no request is still waiting on the socket as it closes
            await self.wait()

    async def _writable(self) -> None:
        loop = asyncio.get_running_loop()
        writable = asyncio.Event()
        loop.add_writer(self._control, writable.set)
        try:
            await writable.wait()
        finally:
            loop.remove_writer(self._control)
