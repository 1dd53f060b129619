"""Tells AgentEnv how to deploy the workshop: as one process on this machine, with no Docker."""

import asyncio
import contextlib
import shlex
import sys
from pathlib import Path

import psutil
from agent_env.env.env import DeployedSandboxEnv, Env
from agent_env.providers.sandbox_providers.local_sandbox import LocalSandboxProvider

SERVER = Path(__file__).parent / "envs" / "workshop" / "server.py"
PORT = 8000  # a sandbox maps it to a free port of this machine
CARD = {
    "name": "workshop",
    "capabilities": {"extensions": [{"uri": "urn:workshop:change/v1", "params": {"endpoint": "/change"}}]},
}


class ProcessProvider(LocalSandboxProvider):
    """Ends a workshop. The `local` provider's teardown would also ask Docker for containers, and there are none."""

    async def terminate_sandbox(self, sandbox_id):
        folder = (await self.get_sandbox(sandbox_id)).work_dir
        with contextlib.suppress(psutil.NoSuchProcess):
            server = psutil.Process(int((folder / "pid").read_text()))
            # The id of a server that died may have gone to another process.
            if server.environ().get("AGENTENV_SANDBOX") == sandbox_id:
                server.kill()
                while server.status() != psutil.STATUS_ZOMBIE:
                    await asyncio.sleep(0.002)


class WorkshopEnv(Env):
    type = "workshop"
    description = "Two machines, and jobs to book on them."

    @classmethod
    def from_dict(cls, data):
        return cls(data["id"], data.get("version"), data.get("metadata"))

    async def deploy(self, sandbox_type="local", **_):
        if sandbox_type != "local":
            raise ValueError(f"the workshop runs only on the local sandbox, not on {sandbox_type!r}")
        sandbox = await LocalSandboxProvider().create_vm(exposed_ports=[PORT])
        command = [sys.executable, "-I", "-S", str(SERVER), str(sandbox.host_port(PORT)), str(sandbox.work_dir)]
        try:
            # The command ends once the server listens, so there is nothing to poll.
            status, _, errors = await sandbox.exec_with_output("sh", "-c", shlex.join(command))
            if status:
                raise RuntimeError(f"the workshop's server did not start: {errors[-500:]}")
        except BaseException:
            await sandbox.terminate()
            raise
        return DeployedSandboxEnv(
            env_id=self.id,
            env_version=self.version,
            environment_card=CARD,
            environment_card_url=f"{sandbox.tunnel_urls[PORT]}/.well-known/agent-env.json",
            sandbox_id=sandbox.sandbox_id,
            sandbox_type="process",
        )
