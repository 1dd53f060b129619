"""One MCP server env, built and ready to be forked. Its server is given and asked what AgentEnv would give and ask.

What is the same in every episode is checked once, on a server of its own. An episode costs one request, for its card.

A server behind the gateway is served directly. The gateway passes on its tools' names, schemas and results as they
are, so all that the server misses is Postgres and the hiding of tools. One that uses either is refused.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
import tenacity
from agent_env.config import get_config
from agent_env.env.envs.mcp_server import MCPServerEnv
from agent_env.env.gateway.constants import AGENT_ENV_HIDDEN_BY_DEFAULT_META_KEY, WELL_KNOWN_PATH
from agent_env.utils.docker.context import extract
from agentenv_protocol.client import mcp_path  # type: ignore[import-untyped]
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client
from mcp.types import Tool

from broker.console.logs import opening_log
from broker.console.text import describe
from broker.episodes import BrokerError
from broker.fork.build import build_image
from broker.fork.image import Image
from broker.fork.template import Server, ServerFailed, Template, open_template

GATEWAY = "gateway"
PROVIDER_TYPES = (GATEWAY, "server")
USE_DOCKER = "Serve the bundle with Docker (--sandbox local)"

_READY_SECONDS = 180
_POSTGRES_DRIVERS = ("psycopg", "psycopg2", "asyncpg", "pg8000")


class _NotYetReady(ServerFailed):
    """It listens, and says so."""


class Service:
    def __init__(self, env: MCPServerEnv, template: Template, http: aiohttp.ClientSession) -> None:
        self._name = env.environment_name
        self._behind_gateway = env.env_provider_type == GATEWAY
        self._template = template
        self._http = http

    async def start(self) -> tuple[Server, dict[str, Any]]:
        """A server and its card. Leaves nothing behind if it fails or is cancelled."""
        server = await self._template.start()
        try:
            return server, await self._card(server)
        except BaseException:
            await server.stop()
            raise

    async def try_out(self) -> None:
        try:
            async with asyncio.timeout(_READY_SECONDS):
                tools = await self._tools()
        except Exception as error:  # the MCP client raises many kinds, and groups of them
            raise BrokerError(f"its server does not work: {describe(error).rstrip('.')}. Correct that.") from error
        names = [tool.name for tool in tools]
        if not names or len(set(names)) < len(names):
            raise BrokerError(f"its server lists the tools {names}. It must list at least one, and none twice.")
        for tool in tools:
            if self._behind_gateway and (tool.meta or {}).get(AGENT_ENV_HIDDEN_BY_DEFAULT_META_KEY) is True:
                raise BrokerError(f'only the gateway would hide its tool "{tool.name}" from the model. {USE_DOCKER}.')

    async def _tools(self) -> list[Tool]:
        server, card = await self.start()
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
async def open_service(env: MCPServerEnv, scratch: Path) -> AsyncIterator[Service]:
    image = await _image_of(env, scratch)
    # Each server is asked once, so a connection that was kept would only hold a descriptor.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with AsyncExitStack() as cleanup:
        http = await cleanup.enter_async_context(aiohttp.ClientSession(connector=connector))
        try:
            _refuse_postgres(env, image)
            template = await cleanup.enter_async_context(open_template(image, _variables(env), scratch / "template"))
            service = Service(env, template, http)
            await service.try_out()
        except BrokerError as error:
            raise BrokerError(f'environment "{env.environment_name}": {error}') from error
        if template.afresh:
            opening_log.warning(
                'each episode of "%s" starts a new interpreter: %s', env.environment_name, template.afresh
            )
        yield service


async def _image_of(env: MCPServerEnv, scratch: Path) -> Image:
    """From the build context as AgentEnv has stored it for Docker, which is without what .dockerignore leaves out."""
    stored = env.docker_image_artifact
    url = stored.build_context_object_url
    if not url or not stored.dockerfile_path:
        raise BrokerError(
            f'environment "{env.environment_name}" is the ready-made image {stored.image_name}, and --sandbox fork '
            f"needs its Dockerfile. {USE_DOCKER}, or put the Dockerfile and its files in the environment's folder."
        )
    _, from_a_bundle, path = stored.description.partition("built from ")
    name = path if from_a_bundle else f"{stored.id}/{stored.dockerfile_path}"
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        archive = Path(folder, "context.tar.gz")
        context = Path(folder, "context")
        await asyncio.to_thread(get_config().get_object_store_at(url).download_to_file, url, str(archive))
        await asyncio.to_thread(extract, archive, context)
        return await build_image(context, stored.dockerfile_path, name=name)


def _refuse_postgres(env: MCPServerEnv, image: Image) -> None:
    for driver in _POSTGRES_DRIVERS:
        if env.env_provider_type == GATEWAY and any(image.python.parents[1].glob(f"lib/*/site-packages/{driver}")):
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
