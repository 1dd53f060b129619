"""A TCP relay between two of our own processes, which can cut, delay, slow and blackhole what passes."""

import asyncio
import contextlib
import time
from urllib.parse import urlsplit

_CATCH_UP = 0.1
"""Seconds by which a slow link may make up for our own delays."""


class Proxy:
    def __init__(self, target):
        address = getattr(target, "address", target)
        self._port = urlsplit(address if "//" in address else f"//{address}").port
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._relays = {}
        self.delay = 0
        self.rate = None
        """Bytes a second, in each direction of each connection."""
        self.passed = {"up": 0, "down": 0}
        self.connections = self.requests = 0
        self.swallow_reply = False
        """Cuts the connection in place of passing on the next reply."""

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0, backlog=4096)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self.url = f"http://{self.address}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.blackhole(False)
        self.cut()
        await asyncio.gather(*self._relays)

    @property
    def open(self):
        return len(self._relays)

    def cut(self):
        for writers in self._relays.values():
            for writer in writers:
                writer.transport.abort()

    def blackhole(self, on=True):
        self._flowing.clear() if on else self._flowing.set()

    async def _relay(self, near_reader, near_writer):
        self.connections += 1
        writers = self._relays[asyncio.current_task()] = [near_writer]
        try:
            with contextlib.suppress(OSError):
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
                writers.append(far_writer)
                await asyncio.gather(self._pipe(near_reader, far_writer), self._pipe(far_reader, near_writer, True))
        finally:
            near_writer.close()
            del self._relays[asyncio.current_task()]

    async def _pipe(self, reader, writer, is_reply=False):
        free_at = 0
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 15 if self.rate else 1 << 20):
                self.requests += data.startswith(b"POST ")
                if is_reply and self.swallow_reply:
                    self.swallow_reply = False
                    break
                await self._flowing.wait()
                if self.delay:
                    await asyncio.sleep(self.delay)
                if self.rate:
                    free_at = max(free_at, time.monotonic() - _CATCH_UP) + len(data) / self.rate
                    await asyncio.sleep(free_at - time.monotonic())
                if writer.is_closing():
                    break
                writer.write(data)
                self.passed["down" if is_reply else "up"] += len(data)
        await self._flowing.wait()
        writer.close()
