"""The FastAPI application: which request goes to which route, and what a failure becomes in HTTP.

The model chooses a POST's path, by naming a tool. A redirect, 404 or 405 would lose the rollout's cookie, and the model
would escape its score with a mask. So every POST that is no other route's is a tool call, and paths are matched still
escaped, so that no percent sign can spell a route.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from broker.client import Client, Credentials
from broker.client.episode import TooManyHeld
from broker.episodes import MAX_ARGUMENT_BYTES, MAX_BODY_BYTES, BrokerError, Failure, Kind
from gym_facade import openapi
from gym_facade.bodies import BadRequest, dumps
from gym_facade.bundle_choice import BundleChoice
from gym_facade.connection import connection_of, unheard_reply
from gym_facade.cookie import Cookie
from gym_facade.descriptors import Descriptors
from gym_facade.disconnects import serve_until_disconnect
from gym_facade.metrics import Metrics
from gym_facade.options import FacadeOptions
from gym_facade.posts import ROLLOUT_PREFIX, Post, read_body, read_head, reply
from gym_facade.readiness import Readiness, bundles_in
from gym_facade.routes import Routes

_MCP_PATHS = ("/mcp", "/mcp/")
_RESEND_AFTER = 0.5
"""Seconds, as in Gym's client."""
_INTERNAL = Failure(Kind.ENVIRONMENT_ERROR, "the facade failed while it served this episode. See its log.")
_STOPPED = Failure(Kind.SHUTDOWN, "the facade's server stopped in the middle of one of this episode's requests.")

Route = Callable[[Post], Awaitable[Response]]

log = logging.getLogger(__name__)


class PostRoute(APIRoute):
    """A route whose endpoint takes the request and gives the response, with no dependencies to solve or clean up.

    FastAPI's provision for those would cost a third of a call.
    """

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        # Every path is a tool's, so otherwise no GET could be a 404, which Gym takes to mean "not offered".
        if scope.get("method") != "POST":
            return Match.NONE, {}
        # A tool call passes every other route first, so those are ruled out before the dearer regular expression.
        if not (self.param_convertors or scope["path"].endswith(self.path)):
            return Match.NONE, {}
        return super().matches(scope)

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self.endpoint(Request(scope, receive))
        await response(scope, receive, send)


class Facade(FastAPI):
    def __init__(
        self,
        options: FacadeOptions,
        credentials: Credentials,
        descriptors: Descriptors | None = None,
        choice: BundleChoice | None = None,
    ) -> None:
        """Without `descriptors`, running out of them is left to the server. `choice` is shared between processes."""
        super().__init__(
            title="gym-facade",
            version=version("episode-broker"),
            description=openapi.DESCRIPTION,
            lifespan=lambda _: self._linked(),
            docs_url=None,  # these two pages load their scripts from another host
            redoc_url=None,
            telemetry={"tracing": False, "metrics": False, "logs": False},  # or each request looks for a collector
        )
        self._options = options
        max_held = math.ceil(options.max_held / options.workers)
        self._heeds_max_held = descriptors is None or 0 < max_held <= descriptors.max_held
        """Or else the descriptors are the nearer limit, and the door has told of them."""
        self._client = Client(
            options.broker,
            job=options.job,
            credentials=credentials,
            timeout=options.broker_timeout,
            max_held=descriptors.max_held if descriptors and not self._heeds_max_held else max_held,
            max_waiting=descriptors.max_waiting if descriptors else 0,
        )
        self._metrics = Metrics()
        self._is_running = False
        self._has_hung_up = False

        self._choice = choice or BundleChoice(options.bundle)
        self._readiness = Readiness(self._client, self._choice)
        routes = Routes(self._client, options, self._choice, self._metrics)
        self._add_post("/seed_session", routes.seed_session, MAX_BODY_BYTES, openapi.SEED_SESSION)
        self._add_post("/verify", routes.verify, MAX_BODY_BYTES, openapi.VERIFY)
        self._add_post("/close_session", routes.close_session, MAX_BODY_BYTES, openapi.CLOSE_SESSION)
        self._add_post("/aggregate_metrics", routes.aggregate_metrics, MAX_BODY_BYTES, openapi.AGGREGATE_METRICS)
        if options.mcp:
            self._add_mcp()
        self._add_post("/{tool:path}", routes.tool, MAX_ARGUMENT_BYTES, openapi.TOOL)
        self._add_gets()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Ahead of any middleware, which then sees the path that is routed."""
        app = super().__call__
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        if scope["method"] == "POST" and not self._is_running:
            raise RuntimeError("the facade reaches its broker only during its lifespan, as in `with TestClient(app):`.")
        scope = {**scope, "path": _routed_path(scope)}
        if connection := connection_of(scope):
            await connection.serve(app, scope, receive, send)
            return
        try:
            await serve_until_disconnect(app, scope, receive, send)
        except asyncio.CancelledError:
            # We cannot hang up, so the model will read the server's own 500 as a tool's output.
            self._give_up(read_head(scope).cookie, _STOPPED)
            raise

    def build_middleware_stack(self) -> ASGIApp:
        """Unless middleware has been added, Gym's posts go straight to their routes, which answer their own errors.

        FastAPI's five built-in layers and its router would be a tenth of the facade's work.
        """
        stack = super().build_middleware_stack()
        if self.user_middleware:
            return stack
        posts = [route for route in self.routes if "POST" in (getattr(route, "methods", None) or ())]

        def app_for(scope: Scope) -> ASGIApp:
            for route in posts if scope.get("method") == "POST" else ():
                match, found = route.matches(scope)
                if match is Match.FULL and isinstance(route, PostRoute):
                    scope.update(found)
                    return route.handle
                if match is Match.FULL:
                    break
            return stack

        return lambda scope, receive, send: app_for(scope)(scope, receive, send)

    @contextlib.asynccontextmanager
    async def _linked(self) -> AsyncIterator[None]:
        async with self._client, asyncio.TaskGroup() as group:
            choosing = group.create_task(self._readiness.until_chosen())
            self._is_running = True
            try:
                yield
            finally:
                self._is_running = False
                choosing.cancel()

    def _add_post(self, path: str, route: Route, body_limit: int, operation: dict[str, Any]) -> None:
        answered = self._metrics.requests[route.__name__]

        async def endpoint(request: Request) -> Response:
            scope = request.scope
            head = read_head(scope)
            try:
                body = await read_body(request.receive, head, body_limit)
                post = Post(head, body, scope["path_params"].get("tool", ""), connection_of(scope))
                try:
                    response = await route(post)
                except TooManyHeld:
                    response = await self._put_off(route, post)
            except ClientDisconnect:
                return unheard_reply()
            except BadRequest as bad:
                response = reply(dumps({"detail": str(bad)}), head.cookie, bad.status)
            except Exception:
                log.exception("a request failed", extra={"episode": head.cookie.episode if head.cookie else ""})
                self._give_up(head.cookie, _INTERNAL)
                response = reply(dumps({"detail": _INTERNAL.reason}), head.cookie, 500)
            answered.inc()
            return response

        self.router.add_api_route(
            path,
            endpoint,
            methods=["POST"],
            name=route.__name__,
            operation_id=route.__name__,
            response_class=Response,
            route_class_override=PostRoute,
            openapi_extra=operation,
        )

    async def _put_off(self, route: Route, post: Post) -> Response:
        """Too many requests wait for a slot. Any status would fail the rollout, but a hang-up makes Gym resend."""
        if post.connection:
            self._note_hang_up()
            post.connection.hang_up()
            raise ClientDisconnect
        while True:
            await asyncio.sleep(_RESEND_AFTER)
            with contextlib.suppress(TooManyHeld):
                return await route(post)

    def _note_hang_up(self) -> None:
        self._metrics.hang_ups.inc()
        if self._heeds_max_held and not self._has_hung_up:
            self._has_hung_up = True
            log.warning(
                "%d requests wait for a slot (--max-held), so further ones are hung up on for Gym to resend. To avoid "
                "that, set global_aiohttp_connector_limit_per_host: 0 in Gym's config, and pass --max-held 0.",
                self._options.max_held,
                extra={"job": self._options.job},
            )

    def _give_up(self, cookie: Cookie | None, failure: Failure) -> None:
        if cookie:
            self._client.episode(cookie.episode).give_up(failure)

    def _add_mcp(self) -> None:
        from gym_facade.mcp import Mcp  # slow to import

        mcp = Mcp(self._client, self._options, self._metrics)
        for path in _MCP_PATHS:
            self.router.add_route(path, mcp, methods=["POST"], include_in_schema=False)  # type: ignore[arg-type]

    def _add_gets(self) -> None:
        @self.get("/", operation_id="alive")
        async def alive() -> dict[str, str]:
            """200 while the facade runs."""
            return {"status": "ok"}

        @self.get("/ready", operation_id="ready", responses={503: {"description": "`status` says why not."}})
        async def ready(response: Response) -> dict[str, str]:
            """200 while a rollout can be played: the broker takes episodes, and the bundle has a ready worker."""
            obstacle = await self._readiness.obstacle()
            if obstacle:
                response.status_code = 503
            return {"status": obstacle or "ok"}

        @self.get("/reverify_mode", operation_id="reverify_mode")
        async def reverify_mode() -> str:
            """`stateless` if a recorded rollout can be scored anew, and `unknown` while the broker is away."""
            if self._options.mcp:
                return "unsupported"
            try:
                bundles = bundles_in(await self._client.status())
                replays = bundles[self._choice.choose(bundles)].get("replay")
            except (BrokerError, KeyError):
                return "unknown"
            return "stateless" if replays else "unsupported"

        @self.get("/metrics", operation_id="metrics", response_class=Response)
        async def metrics() -> Response:
            """Prometheus metrics, as text."""
            self._metrics.link_up.set(self._client.connected)
            return Response(self._metrics.render(), media_type=CONTENT_TYPE_LATEST)

        async def no_event_stream() -> Response:
            """As MCP has a server say it."""
            return Response(status_code=405, headers={"allow": "POST"})

        for path in _MCP_PATHS:
            methods = ["GET", "HEAD", "PUT", "PATCH", "DELETE", "OPTIONS"]
            self.add_api_route(path, no_event_stream, methods=methods, include_in_schema=False)


def _routed_path(scope: Scope) -> str:
    """The path as it was sent, still escaped, without Gym's prefix that names the rollout."""
    raw_path: bytes | None = scope.get("raw_path")  # optional in ASGI
    path = raw_path.decode("latin-1") if raw_path else quote(scope["path"])
    root = scope.get("root_path", "")
    start = len(root) if path.startswith(root) else 0
    if prefix := ROLLOUT_PREFIX.match(path, start):
        return path[:start] + path[prefix.end() :]
    return path
