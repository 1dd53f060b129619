"""One MCP server env, built and ready to be started. Its server is given and asked what AgentEnv would give and ask.

What is the same in every episode is checked once, on a server of its own. An episode costs one request, for its card.

A server behind the gateway is served directly. The gateway passes on its tools' names, schemas and results as they
are, so all that the server misses is Postgres and the hiding of tools. One that uses either is refused.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import aiohttp
import tenacity
from agent_env.env.envs.mcp_server import MCPServerEnv
from agent_env.env.gateway.constants import AGENT_ENV_HIDDEN_BY_DEFAULT_META_KEY, WELL_KNOWN_PATH
from agentenv_protocol.client import mcp_path  # type: ignore[import-untyped]
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client
from mcp.types import Tool

from broker.console.text import describe
from broker.episodes import BrokerError
from broker.sandbox.options import Limits
from broker.sandbox.server import PORT, Server, ServerFailed
from broker.sources.agentenv.sandboxed.runtimes import Built, Runtime, Start

GATEWAY = "gateway"
PROVIDER_TYPES = (GATEWAY, "server")
USE_DOCKER = "Serve the bundle with Docker (--sandbox local)"

_READY_SECONDS = 180
_POSTGRES_DRIVERS = ("psycopg", "psycopg2", "asyncpg", "pg8000")


class _NotYetReady(ServerFailed):
    """It listens, and says so."""


class Service:
    def __init__(self, env: MCPServerEnv, start: Start, limits: Limits, http: aiohttp.ClientSession) -> None:
        self._name = env.environment_name
        self._behind_gateway = env.env_provider_type == GATEWAY
        self._start = start
        self._limits = limits
        self._http = http

    async def start(self, **limits: int) -> tuple[Server, dict[str, Any]]:
        """A server and its card, under the task's own `Limits`. Leaves nothing behind if it fails or is cancelled."""
        server = await self._start(self._limits.model_copy(update=limits))
        try:
            return server, await self._card(server)
        except BaseException as error:
            cause = server.why_ended()
            await server.stop()
            if cause and isinstance(error, aiohttp.ClientError):
                raise ServerFailed(f"as it started, {cause}") from None
            raise

    async def try_out(self, **limits: int) -> None:
        try:
            async with asyncio.timeout(_READY_SECONDS):
                tools = await self._tools(limits)
        except TimeoutError:
            raise BrokerError(
                f"its server did not answer on port {PORT} within {_READY_SECONDS} s. Make it do so."
            ) from None
        except Exception as error:  # the MCP client raises many kinds, and groups of them
            raise BrokerError(f"its server does not work: {describe(error).rstrip('.')}. Correct that.") from error
        names = [tool.name for tool in tools]
        if not names or len(set(names)) < len(names):
            raise BrokerError(f"its server lists the tools {names}. It must list at least one, and none twice.")
        for tool in tools:
            if self._behind_gateway and (tool.meta or {}).get(AGENT_ENV_HIDDEN_BY_DEFAULT_META_KEY) is True:
                raise BrokerError(f'only the gateway would hide its tool "{tool.name}" from the model. {USE_DOCKER}.')

    async def _tools(self, limits: dict[str, int]) -> list[Tool]:
        server, card = await self.start(**limits)
        try:
            url = f"{server.url}/{mcp_path(card).lstrip('/')}"
            async with streamable_http_client(url) as (read, write, _), ClientSession(read, write) as session:
                await session.initialize()
                return (await session.list_tools()).tools
        finally:
            await server.stop()

    @tenacity.retry(retry=tenacity.retry_if_exception_type(_NotYetReady), wait=tenacity.wait_exponential(0.02, 1))
    async def _card(self, server: Server) -> dict[str, Any]:
        async with self._http.get(server.url + WELL_KNOWN_PATH) as response:
            if response.status == 503:
                raise _NotYetReady
            if response.status == 404 and self._behind_gateway:  # which needs no card
                return {"name": self._name}
            if response.status != 200:
                raise ServerFailed(f"it answers {response.status} at {WELL_KNOWN_PATH}, where its card must be")
            card: dict[str, Any] = await response.json(content_type=None)
        if card["name"] != self._name and not self._behind_gateway:
            raise ServerFailed(f'its card is named "{card["name"]}", and must be named "{self._name}"')
        return card


@asynccontextmanager
async def open_service(
    env: MCPServerEnv, runtime: Runtime, limits: Limits, tried_under: dict[str, int]
) -> AsyncIterator[Service]:
    built = await runtime.build(env, _variables(env))
    # Each server is asked once, so a connection that was kept would only hold a descriptor.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with AsyncExitStack() as cleanup:
        http = await cleanup.enter_async_context(aiohttp.ClientSession(connector=connector))
        try:
            _refuse_postgres(env, built)
            service = Service(env, await cleanup.enter_async_context(built.serving), limits, http)
            await service.try_out(**tried_under)
        except BrokerError as error:
            raise BrokerError(f'environment "{env.environment_name}": {error}') from error
        yield service


def _refuse_postgres(env: MCPServerEnv, built: Built) -> None:
    if env.env_provider_type != GATEWAY:
        return
    for driver in _POSTGRES_DRIVERS:
        patterns = [f"{prefix}/lib/python*/*-packages/{driver}" for prefix in ("*", "*/*")]
        if any(any(folder.glob(pattern)) for folder in built.folders for pattern in patterns):
            raise BrokerError(
                f"it installs {driver}, and only the gateway comes with Postgres. {USE_DOCKER}, or if SQLite will do, "
                'set env_provider_type = "server" in its env.toml.'
            )


def _variables(env: MCPServerEnv) -> dict[str, str]:
    name = env.environment_name
    variables = {"ENVIRONMENT_NAME": name, "MCP_HOST": "0.0.0.0", "DATABASE_URL": f"sqlite:////tmp/{name}.sqlite"}
    if env.env_provider_type == GATEWAY:
        variables["SERVICE_NAME"] = name
    return variables
