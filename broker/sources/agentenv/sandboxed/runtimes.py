"""How an env's image is built and its server started, under each of our sandboxes."""

import asyncio
import contextlib
import functools
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

from agent_env.config import get_config
from agent_env.env.envs.mcp_server import MCPServerEnv
from agent_env.utils.docker.context import extract

from broker.console.logs import opening_log
from broker.episodes import BrokerError
from broker.sandbox.container import image as container_images
from broker.sandbox.container.engine import open_engine
from broker.sandbox.container.server import ContainerServer
from broker.sandbox.fork import build as fork_images
from broker.sandbox.fork.follow import Image
from broker.sandbox.fork.template import open_template
from broker.sandbox.options import Limits, SandboxOptions
from broker.sandbox.server import Server
from broker.sandbox.uplink import barred_addresses

Start = Callable[[Limits], Awaitable[Server]]


class Built(NamedTuple):
    folders: tuple[Path, ...]
    """All that the image has installed lies below these."""
    serving: contextlib.AbstractAsyncContextManager[Start]


class _Context(NamedTuple):
    folder: Path
    dockerfile: str
    name: str
    """The Dockerfile's, as the user knows it."""


class Forks:
    def __init__(self, options: SandboxOptions, scratch: Path) -> None:
        self._options = options
        self._scratch = scratch

    async def open(self, cleanup: AsyncExitStack, broker_host: str) -> None:
        self._barred = await barred_addresses(self._options, broker_host)

    async def build(self, env: MCPServerEnv, variables: dict[str, str]) -> Built:
        async with _context_of(env, self._scratch) as context:
            if context is None:
                raise BrokerError(
                    f'environment "{env.environment_name}" is the ready-made image '
                    f"{env.docker_image_artifact.image_name}, and --sandbox fork needs its Dockerfile. "
                    "Use --sandbox container, or put the Dockerfile and its files in the environment's folder."
                )
            image = await fork_images.build_image(
                context.folder, self._options, context.dockerfile, name=context.name, given=variables
            )
        return Built((image.python.parents[2],), self._serving(image, env.environment_name, variables))

    def usage(self) -> Mapping[str, int]:
        return {}

    async def share_images(self) -> None:
        """They are built where hosts share them."""

    @contextlib.asynccontextmanager
    async def _serving(self, image: Image, name: str, variables: dict[str, str]) -> AsyncIterator[Start]:
        folder = Path(tempfile.mkdtemp(prefix="template-", dir=self._scratch))
        async with open_template(image, variables, folder, self._barred) as template:
            if template.afresh:
                opening_log.warning('each episode of "%s" starts a new interpreter: %s', name, template.afresh)
            yield lambda _: template.start()


class Containers:
    def __init__(self, options: SandboxOptions, scratch: Path) -> None:
        self._options = options
        self._scratch = scratch
        self._images: list[container_images.Image] = []

    async def open(self, cleanup: AsyncExitStack, broker_host: str) -> None:
        self._engine = await cleanup.enter_async_context(open_engine(self._options, self._scratch, broker_host))

    async def build(self, env: MCPServerEnv, variables: dict[str, str]) -> Built:
        async with _context_of(env, self._scratch) as context:
            if context is None:
                image = await container_images.ready_image(env.docker_image_artifact.image_name, self._options)
            else:
                image = await container_images.build_image(
                    context.folder, self._options, context.dockerfile, name=context.name
                )
        self._images.append(image)
        return Built(image.layers, contextlib.nullcontext(functools.partial(self._start, image, variables)))

    def usage(self) -> Mapping[str, int]:
        return self._engine.usage()

    async def share_images(self) -> None:
        for image in self._images:
            await container_images.save_for_other_hosts(image, self._options)

    async def _start(self, image: container_images.Image, variables: dict[str, str], limits: Limits) -> Server:
        server = ContainerServer()
        await server.start(self._engine, image, variables, limits)
        return server


Runtime = Forks | Containers


@contextlib.asynccontextmanager
async def _context_of(env: MCPServerEnv, scratch: Path) -> AsyncIterator[_Context | None]:
    """As AgentEnv has stored it for Docker, which is without what .dockerignore leaves out. None for a ready image."""
    stored = env.docker_image_artifact
    url = stored.build_context_object_url
    if not url or not stored.dockerfile_path:
        yield None
        return
    _, from_a_bundle, path = stored.description.partition("built from ")
    name = path if from_a_bundle else f"{stored.id}/{stored.dockerfile_path}"
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        archive = Path(folder, "context.tar.gz")
        context = Path(folder, "context")
        await asyncio.to_thread(get_config().get_object_store_at(url).download_to_file, url, str(archive))
        await asyncio.to_thread(extract, archive, context)
        yield _Context(context, stored.dockerfile_path, name)
