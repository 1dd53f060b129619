"""Makes AgentEnv notice the end of a turn at once, without polling through the rest of it.

AgentEnv polls its agent every 2 s for as long as a turn lasts. A shorter interval would cost a few milliseconds of CPU
for each poll of each open episode. So the agent is given an address here, where a poll waits until the turn has ended
and is only then passed on. Every other request is passed on at once.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp
import orjson
from aiohttp import web

_LONGEST_HOLD_SECONDS = 20  # AgentEnv gives a poll 30 s
_PER_HOP = frozenset({"host", "connection", "content-length", "content-encoding", "transfer-encoding"})


@dataclass(frozen=True)
class _Agent:
    url: str
    turn_over: asyncio.Event


class PollRelay:
    def __init__(self) -> None:
        self._agents: dict[str, _Agent] = {}

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        app = web.Application(client_max_size=0)
        app.router.add_route("*", "/{key}/{path:.*}", self._pass_on)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        # A kept connection could be reused just as the agent's server closes it.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        try:
            async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as self._client:
                await web.TCPSite(runner, "127.0.0.1", 0).start()
                self._url = f"http://127.0.0.1:{runner.addresses[0][1]}"
                yield
        finally:
            await runner.cleanup()

    @contextlib.asynccontextmanager
    async def route(self, url: str, turn_over: asyncio.Event) -> AsyncIterator[str]:
        """An address for the agent at `url`, where polls wait for `turn_over`."""
        key = secrets.token_urlsafe()
        self._agents[key] = _Agent(url, turn_over)
        try:
            yield f"{self._url}/{key}"
        finally:
            del self._agents[key]

    async def _pass_on(self, request: web.Request) -> web.Response:
        key = request.match_info["key"]
        agent = self._agents.get(key)
        if agent is None:
            return web.Response(status=404)
        try:
            body = await request.read()
            if request.match_info["path"] == "a2a" and orjson.loads(body).get("method") == "tasks/get":
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(agent.turn_over.wait(), _LONGEST_HOLD_SECONDS)
            url = agent.url + request.raw_path.removeprefix(f"/{key}")
            headers = {name: value for name, value in request.headers.items() if name.lower() not in _PER_HOP}
            async with self._client.request(request.method, url, data=body, headers=headers) as reply:
                headers = {name: value for name, value in reply.headers.items() if name.lower() not in _PER_HOP}
                return web.Response(status=reply.status, body=await reply.read(), headers=headers)
        except (aiohttp.ClientError, ConnectionError) as error:
            return web.Response(status=502, text=str(error))
