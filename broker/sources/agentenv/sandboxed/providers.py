"""Our classes in the place of AgentEnv's, so that its own steps deploy, load and tear down a sandbox of ours.

AgentEnv asks for Docker only on behalf of its built-in providers, so it builds nothing for these. A deploy writes no
record: the run's context is all that knows of it.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, Self

from agent_env.artifact import EnvironmentArtifact
from agent_env.config import get_config
from agent_env.env.env import DeployedEnv, DeployedSandboxEnv, Env
from agent_env.env.envs.mcp_server import MCPServerEnv
from agent_env.env.gateway.constants import WELL_KNOWN_PATH, data_plane_load_timeout_s
from agent_env.providers.env_providers.env_provider import EnvironmentProvider
from agent_env.providers.sandbox_providers.sandbox_provider import SandboxProvider
from agent_env.task import Task as AgentEnvTask
from agentenv_protocol import FilePart, client  # type: ignore[import-untyped]

from broker.sandbox import FORK
from broker.sandbox.options import SandboxOptions
from broker.sandbox.server import Server
from broker.sources.agentenv.sandboxed.needs import envs_of, limits_in
from broker.sources.agentenv.sandboxed.runtimes import Containers, Forks, Runtime
from broker.sources.agentenv.sandboxed.service import PROVIDER_TYPES, Service, open_service

_END_SECONDS = 5
_OURS = "episode-broker"
"""The type of every sandbox and provider here, to AgentEnv."""

# AgentEnv makes a new object of each class for every use, so what outlasts a use is kept here.
_SERVICES: dict[tuple[str, int | None], Service] = {}
"""By the env's id and version."""
_SERVERS: dict[str, Server] = {}
"""By sandbox id."""


def take_over(sandbox: str) -> None:
    """Holds until AgentEnv's config is reset."""
    config = get_config()
    config.sandbox_registry().update({name: {"impl": _Sandboxes} for name in (sandbox, _OURS)})
    config.env_registry()[MCPServerEnv.type] = _Env
    config.env_provider_registry().update(dict.fromkeys(PROVIDER_TYPES, _Provider))


@asynccontextmanager
async def serving(
    tasks: Mapping[str, AgentEnvTask], sandbox: str, options: SandboxOptions, scratch: Path, broker_host: str
) -> AsyncIterator[Runtime]:
    """Raises `BrokerError` if one of the tasks, given by name, needs what only Docker gives. Leaving ends them all."""
    envs = await asyncio.to_thread(envs_of, tasks, sandbox)
    runtime = Forks(options, scratch) if sandbox == FORK else Containers(options, scratch)
    async with AsyncExitStack() as cleanup:
        await runtime.open(cleanup, broker_host)
        cleanup.callback(_SERVICES.clear)
        for env, limits in envs:
            opening = open_service(env, runtime, options, limits)
            _SERVICES[env.id, env.version] = await cleanup.enter_async_context(opening)
        yield runtime


async def why_ended(sandbox_id: str) -> str:
    """For a server that has failed to answer. Its connections end a moment before its end is reported."""
    server = _SERVERS.get(sandbox_id)
    if server is None:
        return ""
    with suppress(TimeoutError):
        await asyncio.wait_for(server.ended.wait(), _END_SECONDS)
    return server.why_ended()


class _Sandboxes(SandboxProvider):
    async def terminate_sandbox(self, sandbox_id: str) -> None:
        if sandbox_id in _SERVERS:
            await _SERVERS.pop(sandbox_id).stop()


class _Provider(EnvironmentProvider):
    type = _OURS

    async def deploy(self, env: Env, sandbox_provider: SandboxProvider, **fields: Any) -> DeployedEnv:
        assert env.version is not None
        server, card = await _SERVICES[env.id, env.version].start(**limits_in(fields))
        sandbox_id = f"{_OURS}-{secrets.token_hex(8)}"
        _SERVERS[sandbox_id] = server
        return DeployedSandboxEnv(
            env_id=env.id,
            env_version=env.version,
            env_provider_type=self.type,
            environment_card=card,
            environment_card_url=server.url + WELL_KNOWN_PATH,
            sandbox_id=sandbox_id,
            sandbox_type=_OURS,
        )

    async def close(self) -> None:
        """A deploy that fails ends its own server, and teardown ends the others."""


class _Env(MCPServerEnv):
    server: Server

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._env_provider = None  # it has built the built-in one, past the registry

    async def deploy(self, *_: Any, **options: Any) -> DeployedEnv:
        return await _Provider().deploy(self, _Sandboxes(), **options)

    @classmethod
    async def from_deployed_env(cls, deployed: DeployedEnv) -> Self:
        env = Env.get(deployed.env_id, deployed.env_version)
        assert isinstance(env, cls) and isinstance(deployed, DeployedSandboxEnv)
        env.server = _SERVERS[deployed.sandbox_id]
        return env

    async def load_environment_artifact(self, environment_artifact: EnvironmentArtifact) -> None:
        """As AgentEnv does with a container: the file goes into its /data, and the server is told to read it."""
        if environment_artifact.environment_name != self.environment_name:
            raise ValueError(f'"{environment_artifact.id}" is not data of the environment "{self.environment_name}"')
        file = environment_artifact.get_file_artifact()
        content = await asyncio.to_thread(file.load)
        name = PurePosixPath(file.filename).name
        await self.server.put("/data", name, content)
        part = FilePart(file={"uri": f"file:///data/{name}", "mimeType": file.content_type, "name": file.filename})
        timeout = data_plane_load_timeout_s(len(content))
        await client.reset_data(self.server.url, timeout=timeout)
        await client.add_data(self.server.url, [part], timeout=timeout)
