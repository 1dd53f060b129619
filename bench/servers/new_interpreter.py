"""The peer's way to deploy the ledger, in the place of Docker: a new interpreter, with no isolation.

A copy of the bundle holds this file, and `command.json` beside it.
"""

import asyncio
import contextlib
import json
import secrets
import socket
import subprocess
from pathlib import Path

import aiohttp
from agent_env.env.env import DeployedSandboxEnv, Env
from agent_env.providers.sandbox_providers.local_sandbox import LocalSandboxProvider

CONFIG = """
[envs]
impls = ["new_interpreter:InterpreterEnv"]

[sandbox.providers]
process = "new_interpreter:ProcessProvider"
"""
_POLL = 0.05
_SERVERS = {}


class ProcessProvider(LocalSandboxProvider):
    async def terminate_sandbox(self, sandbox_id):
        server = _SERVERS.pop(sandbox_id)
        server.kill()
        await server.wait()


class InterpreterEnv(Env):
    type = "interpreter"
    description = "The ledger."

    @classmethod
    def from_dict(cls, data):
        return cls(data["id"], data.get("version"), data.get("metadata"))

    async def deploy(self, **_):
        command = json.loads(Path(__file__).with_name("command.json").read_text())
        sandbox_id = secrets.token_hex(8)
        with socket.socket() as held:  # bound, so that no other episode is given the port, and free for the server
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("127.0.0.1", 0))
            _, port = held.getsockname()
            _SERVERS[sandbox_id] = await asyncio.create_subprocess_exec(
                *command["arguments"],
                cwd=command["folder"],
                env=command["variables"] | {"MCP_PORT": str(port)},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            await _until_listening(_SERVERS[sandbox_id], port)
        url = f"http://127.0.0.1:{port}/.well-known/agent-env.json"
        async with aiohttp.request("GET", url) as reply:
            card = await reply.json()
        return DeployedSandboxEnv(
            env_id=self.id,
            env_version=self.version,
            environment_card=card,
            environment_card_url=url,
            sandbox_id=sandbox_id,
            sandbox_type="process",
        )


async def _until_listening(server, port):
    """With bare sockets, so that the waiting costs the peer next to nothing."""
    while server.returncode is None:
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        await asyncio.sleep(_POLL)
    raise RuntimeError(f"the ledger's server ended with status {server.returncode}")
