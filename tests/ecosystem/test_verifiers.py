"""verifiers' own `vf-eval`, from an environment of its own, against the facade. Only the model is scripted."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from examples.policy import Step, next_action
from tests import bundles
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


def workshop_with_a_failing_task(folder):
    """Its task `to-2` cannot be deployed. With it, one run of `vf-eval`, which is slow to start, shows both ends."""
    bundle = bundles.workshop_copy(folder / "workshop")
    counter = bundles.failing_deploy(folder / "counter")
    for name in ("envs/counter", "artifacts/reach-2"):
        shutil.copytree(counter / name, bundle / name)
    shutil.copy(counter / "counter_env.py", bundle)
    task = (counter / "tasks/to-2.json").read_text()
    (bundle / "tasks/to-2.json").write_text(task.replace('"id": "count"', '"id": "value"'))
    config = bundle / ".agentenv/config.toml"
    config.write_text(config.read_text().replace("impls = [", 'impls = ["counter_env:CounterEnv", '))
    return bundle


@pytest.mark.parametrize("mcp", [False, True], ids=["direct", "mcp"])
async def test_verifiers_gets_agentenvs_own_rewards_and_an_error_for_a_failed_deploy(stack, evaluate, reference, mcp):
    flags = "--reward=value", "--workers=1", "--outage-timeout=0"
    broker = await stack.broker(*flags, source=workshop_with_a_failing_task(stack.folder))
    facade = await stack.facade(broker, "--masked-as-error", *["--mcp"] * mcp)
    rows = [row for row in await rows_of(broker) if row["task_id"] in (*TASKS, "to-2")]
    if mcp:  # so that they can only come from /mcp
        rows = [row | {PARAMS: {"input": row[PARAMS]["input"]}} for row in rows]
    traces = await evaluate(facade, rows)

    failed = traces.pop("to-2")
    assert not failed["ok"]
    assert not any(failed["rewards"].values())
    assert ("no counter is in stock" if mcp else "502 Bad Gateway") in json.dumps(failed["errors"])

    assert [trace["errors"] for trace in traces.values()] == [[]] * len(TASKS)
    assert {task: trace["rewards"]["nemo_gym"]["score"] for task, trace in traces.items()} == reference
    assert len(set(reference.values())) > 1
    await until_usage(broker, held_slots=0)
