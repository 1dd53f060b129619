"""The ASGI application.

FastAPI serves the GET routes and the lifespan. A POST is the hot path, so it is read and answered here, ahead of
FastAPI's routing and parameter injection, which would cost more than the rest of a call.
"""

import asyncio
import contextlib
import logging
import math
import re
from collections.abc import AsyncIterator

import fastapi
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.types import ASGIApp, Receive, Scope, Send

from broker.client import Client, Credentials
from broker.client.episode import TooManyHeld
from broker.console.process import prepare_to_serve
from broker.episodes import MAX_ARGUMENT_BYTES, MAX_BODY_BYTES, MIB, Failure, Kind
from gym_facade.bodies import Refused, dumps
from gym_facade.connection import SCOPE_KEY, Connection
from gym_facade.cookie import Cookie, read_cookie
from gym_facade.metrics import Metrics
from gym_facade.options import FacadeOptions
from gym_facade.routes import Request, Response, Routes, idempotency_key

_ROLLOUT_PREFIX = re.compile(rb"/ng-rollout/[A-Za-z0-9][A-Za-z0-9._-]*(?:/training-token-capture)?(?=/)")
_INTERNAL = Failure(Kind.ENVIRONMENT_ERROR, "the facade failed while it served this episode. See its log.")

log = logging.getLogger(__name__)


class Facade(fastapi.FastAPI):
    def __init__(self, options: FacadeOptions, credentials: Credentials) -> None:
        super().__init__(lifespan=lambda _: self._linked(), openapi_url=None)
        max_held = math.ceil(options.max_held / options.workers)
        self._client = client = Client(
            options.broker, job=options.job, credentials=credentials, timeout=options.broker_timeout, max_held=max_held
        )
        self._options = options
        self._routes = routes = Routes(client, options)
        self._named = {
            route.__name__: route
            for route in (routes.seed_session, routes.verify, routes.close_session, routes.aggregate_metrics)
        }
        self._metrics = metrics = Metrics()
        self._mcp: ASGIApp | None = None
        self._has_hung_up = False

        @self.get("/")
        async def alive() -> dict[str, str]:
            return {"status": "ok"}

        @self.get("/ready")
        async def ready(response: fastapi.Response) -> dict[str, str]:
            response.status_code = 200 if client.connected else 503
            return {"status": "ok" if client.connected else f"no link to the broker at {options.broker}"}

        @self.get("/reverify_mode")
        async def reverify_mode() -> str:
            return "unsupported"

        @self.get("/metrics")
        async def scrape() -> fastapi.Response:
            metrics.link_up.set(client.connected)
            return fastapi.Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @contextlib.asynccontextmanager
    async def _linked(self) -> AsyncIterator[None]:
        async with self._client, contextlib.AsyncExitStack() as stack:
            if self._options.mcp:
                from gym_facade.mcp import Mcp

                self._mcp = mcp = Mcp(self._client, self._options.bundle or "episode_broker")
                await stack.enter_async_context(mcp.running())
            prepare_to_serve()
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await super().__call__(scope, receive, send)
        path: bytes = scope["raw_path"]  # still escaped, so that no percent sign can spell a route
        if prefix := _ROLLOUT_PREFIX.match(path):
            path = path[prefix.end() :]
        if scope["method"] != "POST":
            if path in (b"/mcp", b"/mcp/"):  # how MCP says that there is no event stream
                return await fastapi.Response(status_code=405, headers={"allow": "POST"})(scope, receive, send)
            return await super().__call__({**scope, "path": path.decode()}, receive, send)
        connection, cycle = scope[SCOPE_KEY]
        try:
            if self._mcp and path in (b"/mcp", b"/mcp/"):
                self._metrics.requests["mcp"].inc()
                return await self._mcp(scope, receive, send)
            connection.handler = asyncio.current_task()
            response = await self._post(path[1:].decode(), connection, scope, receive)
            if connection.flow.write_paused:
                await connection.flow.drain()
        except TooManyHeld:
            self._note_hang_up()
            connection.hang_up(cycle)
        except asyncio.CancelledError:
            # The caller has gone, or we are stopping. A 500 would reach the model as the tool's output.
            connection.hang_up(cycle)
        else:
            headers = b"content-type: %s\r\n" % response.media_type
            headers += response.cookie.header() if response.cookie else b""
            connection.reply(cycle, response.status, headers, response.body)
        finally:
            connection.handler = None

    async def _post(self, name: str, connection: Connection, scope: Scope, receive: Receive) -> Response:
        cookie: Cookie | None = None
        resends, key, length = False, b"", 0
        for header, value in scope["headers"]:
            if header == b"cookie":
                cookie = cookie or read_cookie(value)
            elif header == b"user-agent":
                resends = b"aiohttp" in value
            elif header == b"content-length":
                length = int(value)
            elif header == b"idempotency-key":
                key = idempotency_key(value)
        route = self._named.get(name)
        try:
            body = await _read_body(receive, length, MAX_BODY_BYTES if route else MAX_ARGUMENT_BYTES)
            request = Request(connection, cookie, body, resends, key)
            response = await (route(request) if route else self._routes.tool(request, name))
        except Refused as refused:
            response = Response(dumps({"detail": str(refused)}), cookie, refused.status)
        except TooManyHeld:
            raise
        except Exception:
            log.exception("a request failed", extra={"episode": cookie.episode if cookie else ""})
            if cookie:
                self._client.episode(cookie.episode).give_up(_INTERNAL)
            response = Response(dumps({"detail": _INTERNAL.reason}), cookie, 500)
        self._metrics.requests[name if route else "tool"].inc()
        if response.masked:
            self._metrics.count_masked(response.masked.kind)
        return response

    def _note_hang_up(self) -> None:
        self._metrics.hang_ups.inc()
        if not self._has_hung_up:
            self._has_hung_up = True
            log.warning(
                "%d requests wait for a slot (--max-held), so further ones are hung up on for Gym to resend. To avoid "
                "that, set global_aiohttp_connector_limit_per_host: 0 in Gym's config, and pass --max-held 0.",
                self._options.max_held,
                extra={"job": self._options.job},
            )


async def _read_body(receive: Receive, length: int, limit: int) -> bytes:
    chunks, size = [], 0
    while max(length, size) <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise asyncio.CancelledError
        chunks.append(message["body"])
        size += len(message["body"])
        if not message["more_body"] and size <= limit:
            return b"".join(chunks)
    raise Refused(413, f"the body is over the limit of {limit // MIB} MiB.")
