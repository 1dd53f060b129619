"""Small AgentEnv bundles for tests, whose environment is a counter on the real MCP server library.

Tasks `to-2` and `to-3` have two turns, and the score `count` is the share of that number which the counter reached.
Tools: `add(amount)`, `picture()`, `complain()` (a tool's own error) and `die()` (ends the environment's process).
The deploy cleans up nothing when it fails, and the verifier scores a dead environment 0, as careless ones do.
"""

import json
import shutil
from pathlib import Path

WORKSHOP = Path(__file__).parents[1] / "examples" / "workshop"

ENV = """
import asyncio, shlex, sys

import httpx
from agent_env.env.env import DeployedSandboxEnv, Env
from agent_env.providers.sandbox_providers.sandbox_provider import build_sandbox_provider

CARD = {"name": "counter", "capabilities": {"extensions": [{"uri": "urn:unlock", "params": {"endpoint": "/unlock"}}]}}


class CounterEnv(Env):
    type = "counter"

    @classmethod
    def from_dict(cls, data):
        return cls(data["id"], data.get("version"), data.get("metadata"))

    async def deploy(self, **_):
        sandbox = await build_sandbox_provider("local").create_vm(exposed_ports=[8000])
        url, fate = sandbox.tunnel_urls[8000], self.metadata["deploy"]
        command = [sys.executable, "-c", self.metadata["server"], str(sandbox.host_port(8000))]
        command = shlex.join(command if fate == "works" else ["sleep", "600"])
        await sandbox.exec_script(f"cd /app; {command} >log 2>&1 & touch started")
        if fate == "fails":
            raise RuntimeError("no counter is in stock")
        async with httpx.AsyncClient() as client:
            while True:
                try:
                    await client.get(f"{url}/count")
                    break
                except httpx.TransportError:
                    await asyncio.sleep(0.05)
        return DeployedSandboxEnv(
            env_id=self.id, env_version=self.version, sandbox_id=sandbox.sandbox_id, sandbox_type="local",
            environment_card=CARD, environment_card_url=f"{url}/.well-known/agent-env.json",
        )
"""

SERVER = """
import os, sys

from mcp.server.fastmcp import FastMCP, Image
from starlette.responses import JSONResponse

server = FastMCP("counter", port=int(sys.argv[1]))
count = 0

@server.tool()
def add(amount: int) -> str:
    global count
    count += amount
    return str(count)

def double() -> str:
    return add(count)

@server.tool()
def picture():
    return ["Here it is.", Image(data=b"12345", format="png")]

@server.tool()
def complain() -> str:
    raise ValueError("the counter is tired")

@server.tool()
def die() -> str:
    os._exit(1)

@server.custom_route("/count", ["GET"])
async def read(request):
    return JSONResponse(count)

@server.custom_route("/die", ["GET"])
async def stop(request):
    die()

@server.custom_route("/unlock", ["POST"])
async def unlock(request):
    server.add_tool(double)
    return JSONResponse({})

server.run("streamable-http")
"""

VERIFIER = """
import httpx

async def verify(mcp_url):
    async def get(path):
        try:
            async with httpx.AsyncClient() as client:
                return (await client.get(mcp_url.removesuffix("/mcp") + path)).json()
        except httpx.HTTPError:
            return 0

    target = {target}
    {body}
"""

VERIFIERS = {
    "works": 'return [{"score": await get("/count") / target}]',
    "crashes": 'raise KeyError("the verifier slipped")',
    "kills": 'return [{"score": await get("/die")}]',
    "nan": 'return [{"score": float("nan")}]',
}


def counter(folder, *, deploy="works", verifier="works", second_tool=False, reply_score=False, tolerant=False):
    """Writes the bundle to `folder`, and returns that.

    `deploy` is "works", "fails" or "hangs", and `verifier` a key of VERIFIERS. `second_tool` makes the second turn
    offer `double()` as well. `reply_score` adds the score `reply`: 1 if the first turn's reply has "done" in it.
    `tolerant` tells AgentEnv to carry on past any step that fails.
    """
    files = {
        ".agentenv/config.toml": '[envs]\nimpls = ["counter_env:CounterEnv"]\n',
        "counter_env.py": ENV,
        "envs/counter/env.toml": f'type = "counter"\n[metadata]\ndeploy = "{deploy}"\nserver = {json.dumps(SERVER)}\n',
        "evals/hard.toml": 'tasks = ["to-3"]\n',
    }
    for target in (2, 3):
        unlock = {"env_id": "counter", "directives": [{"service": "counter", "uri": "urn:unlock"}]}
        count = {"env_id": "counter", "file_artifact_id": f"reach-{target}", "score_aggregator": "weighted_average"}
        reply = {"prompt_id": "first", "criteria": [{"type": "response_contains", "needles": ["done"]}]}
        steps = [
            {"id": "env", "type": "deploy_env", "env_id": "counter"},
            {"id": "agent", "type": "deploy_agent", "env_ids": ["counter"], "system_prompt": "You count."},
            {"id": "first", "type": "prompt_agent", "prompt_id": "first", "prompt": f"Count to {target}."},
            second_tool and {"id": "unlock", "type": "apply_server_config", **unlock},
            {"id": "second", "type": "prompt_agent", "prompt": "Check your count."},
            {"id": "count", "type": "env_outcome_verifier", **count},
            reply_score and {"id": "reply", "type": "agent_prompt_response_verifier", **reply},
        ]
        files[f"tasks/to-{target}.json"] = json.dumps([s | {"fail_task_on_error": not tolerant} for s in steps if s])
        files[f"artifacts/reach-{target}/verify.py"] = VERIFIER.format(target=target, body=VERIFIERS[verifier])
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def failing_deploy(folder):
    """Every deploy fails with "no counter is in stock", and leaves a process in its sandbox."""
    return counter(folder, deploy="fails")


def second_turn_tool(folder):
    """The second turn offers `double`, which the first does not."""
    return counter(folder, second_tool=True)


def edit_steps(folder, task, **fields_by_step):
    path = folder / f"tasks/{task}.json"
    path.write_text(json.dumps([step | fields_by_step.get(step["id"], {}) for step in json.loads(path.read_text())]))


def insert_step(folder, task, step, before=None):
    path = folder / f"tasks/{task}.json"
    steps = json.loads(path.read_text())
    steps.insert([*(each["id"] for each in steps), None].index(before), step)
    path.write_text(json.dumps(steps))


def workshop_copy(folder):
    return shutil.copytree(WORKSHOP, folder, ignore=shutil.ignore_patterns("__pycache__"))
