"""The FastAPI application: which request goes to which route, and what a failure becomes in HTTP.

The model chooses a POST's path, by naming a tool. A redirect, 404 or 405 would lose the rollout's cookie, and the model
would escape its score with a mask. So every POST that is no other route's is a tool call, and paths are matched still
escaped, so that no percent sign can spell a route.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from broker.client import Client, Credentials
from broker.client.episode import TooManyHeld
from broker.episodes import CLOSED, MAX_ARGUMENT_BYTES, MAX_BODY_BYTES, BrokerError, Failure, Kind
from gym_facade.bodies import BadRequest, dumps
from gym_facade.cookie import Cookie
from gym_facade.metrics import Metrics
from gym_facade.options import FacadeOptions
from gym_facade.posts import Post, read_body, read_head, reply, routed_path
from gym_facade.readiness import BundleChoice, Readiness, bundles_in, choices_in
from gym_facade.routes import Routes
from gym_facade.server.callers import allowed_peers, why_refused
from gym_facade.server.connection import connection_of, unheard_reply
from gym_facade.server.descriptors import Descriptors
from gym_facade.server.disconnects import serve_until_disconnect
from gym_facade.server.held import HeldRequests

_MCP_PATHS = ("/mcp", "/mcp/")
_INTERNAL = Failure(Kind.ENVIRONMENT_ERROR, "the facade failed while it served this episode. See its log.")
_STOPPED = Failure(Kind.SHUTDOWN, "the facade's server stopped in the middle of one of this episode's requests.")

Route = Callable[[Post], Awaitable[Response]]

log = logging.getLogger(__name__)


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
            lifespan=lambda _: self._linked(),
            generate_unique_id_function=lambda route: route.name,
            docs_url=None,  # these two pages load their scripts from another host
            redoc_url=None,
            telemetry={"tracing": False, "metrics": False, "logs": False},  # or each request looks for a collector
        )
        self._options = options
        self._peers = allowed_peers(options)
        self._metrics = Metrics()
        self._held = HeldRequests(options, descriptors, self._metrics.hang_ups)
        self._client = Client(
            options.broker,
            job=options.job,
            credentials=credentials,
            timeout=options.broker_timeout,
            max_held=self._held.max_held,
            max_waiting=self._held.max_waiting,
        )
        self._is_running = False

        self._choice = choice or BundleChoice(options.bundle)
        self._readiness = Readiness(self._client, self._choice)
        routes = Routes(self._client, options, self._choice, self._metrics)
        self._tool_call = partial(self._answer, routes.tool, MAX_ARGUMENT_BYTES)
        self._posts: dict[str, ASGIApp] = {
            f"/{route.__name__}": partial(self._answer, route, MAX_BODY_BYTES)
            for route in (routes.seed_session, routes.verify, routes.close_session, routes.aggregate_metrics)
        }
        if options.mcp:
            from gym_facade.mcp import Mcp  # slow to import

            self._posts |= dict.fromkeys(_MCP_PATHS, Mcp(self._client, options, self._metrics))
        self._add_other_methods()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Ahead of any middleware, which then sees the path that is routed."""
        if scope["type"] != "http":
            await super().__call__(scope, receive, send)
            return
        if refusal := why_refused(scope, self._peers):
            await _error(403, refusal, None)(scope, receive, send)
            return
        if scope["method"] == "POST" and not self._is_running:
            raise RuntimeError("the facade reaches its broker only during its lifespan, as in `with TestClient(app):`.")
        connection = connection_of(scope)
        serve = connection.serve if connection else serve_until_disconnect
        try:
            await serve(super().__call__, {**scope, "path": routed_path(scope)}, receive, send)
        except asyncio.CancelledError:
            # Another server than ours cannot hang up, so the model will read its 500 as a tool's output.
            self._give_up(read_head(scope).cookie, _STOPPED)
            raise

    def build_middleware_stack(self) -> ASGIApp:
        """POSTs pass only through middleware that has been added, since they answer their own errors.

        FastAPI's built-in layers, router and dependencies would cost over a third of a call.
        """
        if not self.user_middleware:
            return self._taking_posts(super().build_middleware_stack())
        self.user_middleware.append(Middleware(self._taking_posts))  # the last is the innermost
        return super().build_middleware_stack()

    def openapi(self) -> dict[str, Any]:
        from gym_facade import schemas  # slow to import

        routes = [*schemas.router.routes, *self.routes]
        return get_openapi(title=self.title, version=self.version, description=schemas.DESCRIPTION, routes=routes)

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

    def _taking_posts(self, app: ASGIApp) -> ASGIApp:
        """The router knows no POST, so any other unknown request is a 404, which Gym takes to mean "not offered"."""

        def dispatch(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
            if scope.get("method") != "POST":
                return app(scope, receive, send)
            return self._posts.get(_path_in_app(scope), self._tool_call)(scope, receive, send)

        return dispatch

    async def _answer(self, route: Route, body_limit: int, scope: Scope, receive: Receive, send: Send) -> None:
        head = read_head(scope)
        try:
            body = await read_body(receive, head, body_limit)
            post = Post(head, body, _path_in_app(scope)[1:], connection_of(scope))
            try:
                response = await route(post)
            except TooManyHeld:
                response = await self._held.put_off(post.connection, partial(route, post))
        except ClientDisconnect:
            await unheard_reply()(scope, receive, send)
            return
        except BadRequest as bad:
            response = _error(bad.status, str(bad), head.cookie)
        except Exception:
            log.exception("a request failed", extra={"episode": head.cookie.episode if head.cookie else ""})
            self._give_up(head.cookie, _INTERNAL)
            response = _error(500, _INTERNAL.reason, head.cookie)
        self._metrics.requests[route.__name__].inc()
        await response(scope, receive, send)

    def _give_up(self, cookie: Cookie | None, failure: Failure) -> None:
        if cookie:
            self._client.episode(cookie.episode).give_up(failure)

    def _add_other_methods(self) -> None:
        @self.delete("/close_session", status_code=204)
        async def cancel(request: Request) -> None:
            """Ends the cookie's episode at once and unscored. A model's calls are POSTs, so it cannot ask for this."""
            self._give_up(read_head(request.scope).cookie, CLOSED)

        @self.get("/")
        async def alive() -> dict[str, str]:
            """200 while the facade runs."""
            return {"status": "ok"}

        @self.get("/ready", responses={503: {"description": "`status` says why not."}})
        async def ready(response: Response) -> dict[str, str]:
            """200 while a rollout can be played: the broker takes episodes, and the bundle has a ready worker."""
            obstacle = await self._readiness.obstacle()
            if obstacle:
                response.status_code = 503
            return {"status": obstacle or "ok", "broker": self._options.broker}

        @self.get("/reverify_mode")
        async def reverify_mode() -> str:
            """`stateless` if a recorded rollout can be scored anew, and `unknown` while the broker is away."""
            if self._options.mcp:
                return "unsupported"
            try:
                status = await self._client.status()
                replays = bundles_in(status)[self._choice.choose(choices_in(status, ""))]["replay"]
            except (BrokerError, KeyError):
                return "unknown"
            return "stateless" if replays else "unsupported"

        @self.get("/metrics", response_class=Response)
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


def _path_in_app(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def _error(status: int, detail: str, cookie: Cookie | None) -> Response:
    return reply(dumps({"detail": detail}), cookie, status)
