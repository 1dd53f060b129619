"""verifiers' own `vf-eval`, from an environment of its own, against the facade. Only the model is scripted."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from examples.policy import Step, next_action
from tests import bundles, counting
from tests.sources.rollouts import PARAMS, rows_of
from tests.stack import BIN, ROOT, until_usage

CONSTRAINTS = Path(__file__).with_name("verifiers-constraints.txt")
FOLDER = ROOT / ".tools" / "verifiers"
[DOCUMENTED_CONFIG] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.DOTALL)
TASKS = ["day-00", "day-01", "day-02"]


@pytest.fixture(scope="module")
def vf_eval():
    """The command, and the variables under which its harness builds an environment in FOLDER with our uv."""
    uv, venv = BIN / "uv", FOLDER / "venv"
    subprocess.run([uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, venv], check=True)
    install = ["pip", "install", "--quiet", "--python", venv, "--constraint", CONSTRAINTS]
    subprocess.run([uv, *install, "verifiers"], check=True)
    return venv / "bin" / "vf-eval", {
        "HOME": str(FOLDER),
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": "",
        "UV_CACHE_DIR": subprocess.check_output([uv, "cache", "dir"], text=True).strip(),
        "UV_PYTHON": str(venv / "bin" / "python"),
        "SCRIPTED_MODEL_KEY": "none",
    }


@pytest.fixture(scope="module")
def reference():
    return json.loads(subprocess.check_output([sys.executable, "-m", "examples.reference", *TASKS], cwd=ROOT))


async def complete(request):
    """The scripted policy as a streamed chat completion."""
    messages = (await request.json())["messages"]
    calls = [call["function"] for message in messages for call in message.get("tool_calls") or ()]
    outputs = [message["content"] for message in messages if message["role"] == "tool"]
    history = [Step(c["name"], json.loads(c["arguments"]), output) for c, output in zip(calls, outputs, strict=True)]
    if isinstance(action := next_action("", history), str):
        delta, reason = {"content": action}, "stop"
    else:
        function = {"name": action.tool, "arguments": json.dumps(action.arguments)}
        call = {"index": 0, "id": f"call-{len(calls)}", "type": "function", "function": function}
        delta, reason = {"tool_calls": [call]}, "tool_calls"
    choice = {"index": 0, "delta": {"role": "assistant"} | delta, "finish_reason": reason}
    chunk = {"id": "scripted", "object": "chat.completion.chunk", "created": 0, "model": "m", "choices": [choice]}
    return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


@pytest.fixture
async def evaluate(stack, vf_eval):
    """Runs `vf-eval` over rows, and returns its traces by task id."""
    command, variables = vf_eval
    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)

    async def evaluate(facade, rows):
        (stack.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (stack.folder / "eval.toml").write_text(DOCUMENTED_CONFIG.replace("http://127.0.0.1:7401", facade.url))
        client = ["--client.base-url", str(model.make_url("/v1")), "--client.api-key-var", "SCRIPTED_MODEL_KEY"]
        # Not through the stack: verifiers logs a traceback for a rollout that fails.
        process = await asyncio.create_subprocess_exec(
            *[command, "@", "eval.toml", "--no-push", "--no-rich", "--run.name", "run", "--model", "m", *client],
            cwd=stack.folder,
            env=stack.environment | variables,
            stdout=subprocess.DEVNULL,
        )
        try:
            assert await process.wait() == 0
        finally:
            if process.returncode is None:
                process.terminate()
        episodes = map(json.loads, (stack.folder / "outputs/run/traces.jsonl").read_text().splitlines())
        return {trace["task"]["data"]["row"]["task_id"]: trace for episode in episodes for trace in episode["traces"]}

    async with TestServer(app) as model:
        yield evaluate


@pytest.mark.parametrize("mcp", [False, True], ids=["direct", "mcp"])
async def test_verifiers_scores_the_workshop_with_agentenvs_own_rewards(stack, evaluate, reference, mcp):
    broker = await stack.broker("--reward=value", source=bundles.WORKSHOP)
    facade = await stack.facade(broker, "--masked-as-error", *["--mcp"] * mcp)
    rows = [row for row in await rows_of(broker) if row["task_id"] in TASKS]
    if mcp:  # so that they can only come from /mcp
        rows = [row | {PARAMS: {"input": row[PARAMS]["input"]}} for row in rows]
    traces = await evaluate(facade, rows)

    assert [trace["errors"] for trace in traces.values()] == [[]] * len(TASKS)
    assert {task: trace["rewards"]["nemo_gym"]["score"] for task, trace in traces.items()} == reference
    assert len(set(reference.values())) > 1
    await until_usage(broker, held_slots=0)


@pytest.mark.parametrize("mcp", [False, True], ids=["direct", "mcp"])
async def test_a_failed_deploy_is_an_error_to_verifiers_and_never_a_reward(stack, evaluate, mcp):
    broker = await stack.broker(source=bundles.failing_deploy(stack.folder / "broken"))
    facade = await stack.facade(broker, "--masked-as-error", *["--mcp"] * mcp)
    [trace] = (await evaluate(facade, [counting.row(task_id="to-2")])).values()

    assert not trace["ok"]
    assert not any(trace["rewards"].values())
    assert ("no counter is in stock" if mcp else "502 Bad Gateway") in json.dumps(trace["errors"])
