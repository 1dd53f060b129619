"""Our classes in the place of AgentEnv's, so that its own steps deploy, load and tear down a fork.

AgentEnv asks for Docker only on behalf of its built-in providers, so it builds nothing for these. A deploy writes no
record: the run's context is all that knows of it.
"""

import asyncio
import os
import secrets
from pathlib import PurePosixPath
from typing import Any, Self

from agent_env.artifact import EnvironmentArtifact
from agent_env.config import get_config
from agent_env.env.env import DeployedEnv, DeployedSandboxEnv, Env
from agent_env.env.envs.mcp_server import MCPServerEnv
from agent_env.env.gateway.constants import WELL_KNOWN_PATH, data_plane_load_timeout_s
from agent_env.providers.env_providers.env_provider import EnvironmentProvider
from agent_env.providers.sandbox_providers.sandbox_provider import SandboxProvider
from agentenv_protocol import FilePart, client  # type: ignore[import-untyped]

from broker.fork import FORK
from broker.fork.template import Server
from broker.sources.agentenv.forked.service import PROVIDER_TYPES, Service

# AgentEnv makes a new object of each class for every use, so what outlasts a use is kept here.
SERVICES: dict[tuple[str, int | None], Service] = {}
"""By the env's id and version."""
_SERVERS: dict[str, Server] = {}
"""By sandbox id."""


def take_over() -> None:
    """Holds until AgentEnv's config is reset."""
    config = get_config()
    config.sandbox_registry()[FORK] = {"impl": _Sandboxes}
    config.env_registry()[MCPServerEnv.type] = _Env
    config.env_provider_registry().update(dict.fromkeys(PROVIDER_TYPES, _Provider))


class _Sandboxes(SandboxProvider):
    async def terminate_sandbox(self, sandbox_id: str) -> None:
        if sandbox_id in _SERVERS:
            await _SERVERS.pop(sandbox_id).stop()


class _Provider(EnvironmentProvider):
    type = FORK

    async def deploy(self, env: Env, sandbox_provider: SandboxProvider, **_: Any) -> DeployedEnv:
        assert env.version is not None
        server, card = await SERVICES[env.id, env.version].start()
        sandbox_id = f"{FORK}-{secrets.token_hex(8)}"
        _SERVERS[sandbox_id] = server
        return DeployedSandboxEnv(
            env_id=env.id,
            env_version=env.version,
            env_provider_type=self.type,
            environment_card=card,
            environment_card_url=server.url + WELL_KNOWN_PATH,
            sandbox_id=sandbox_id,
            sandbox_type=FORK,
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
        path = await asyncio.to_thread(_put_in_data, self.server, PurePosixPath(file.filename).name, content)
        part = FilePart(file={"uri": f"file://{path}", "mimeType": file.content_type, "name": file.filename})
        timeout = data_plane_load_timeout_s(len(content))
        await client.reset_data(self.server.url, timeout=timeout)
        await client.add_data(self.server.url, [part], timeout=timeout)


def _put_in_data(server: Server, name: str, content: bytes) -> str:
    """Follows no link of the server's, which could lead to a file of this host's."""
    folder = f"/proc/{server.pid}/root/data"
    if not os.path.lexists(folder):
        os.mkdir(folder)
    data = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        with open(name, "wb", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW, dir_fd=data)) as file:
            file.write(content)
    finally:
        os.close(data)
    return f"/data/{name}"
