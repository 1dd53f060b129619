"""The ledger example as a workload: how its server is started, how a task is played, and what that must earn."""

import asyncio
import json

import pytest

from bench.load import Rollout, check_reward
from bench.transcripts import response, row
from examples.ledger_policy import next_action
from examples.policy import Call, Step
from tests.upstreams import ROOT

LEDGER = ROOT / "examples/ledger"
TASKS = sorted(LEDGER.glob("tasks/*.json"))
TOOLS = ["view", "settle", "reopen", "end_turn"]


def command_of(image, bytecode):
    """The image's command and nothing else: no namespaces, and its bytecode cached. It lacks only MCP_PORT."""
    return {
        "arguments": [str(image.python), *image.arguments],
        "folder": str(image.files / image.workdir.lstrip("/")),
        "variables": {**image.variables, "MCP_HOST": "127.0.0.1", "PYTHONPYCACHEPREFIX": str(bytecode)},
    }


def true_reward(task):
    """What the policy earns on the books in the task's file, worked out with no server."""
    (books,) = (step["directives"][0]["args"] for step in json.loads(task.read_text()) if step["id"] == "load")
    history = [Step("view", {}, json.dumps(books))]
    while isinstance(action := next_action("", history), Call):
        history.append(Step(*action, ""))
    settled = sum(books["payments"][step.arguments["payment"]] for step in history[1:])
    return settled / sum(books["payments"].values())


async def play_task(session, contender, number, turn=0, while_open=None):
    """The model takes `turn` seconds before each call, and before its last reply."""
    index = number % len(TASKS)
    rollout = Rollout(session, contender, row("all", index, TASKS[index].stem, TOOLS))
    await rollout.seed()
    await asyncio.sleep(turn)
    history = [Step("view", {}, (await rollout.post("view", {})).decode())]
    if while_open:
        await while_open()
    await asyncio.sleep(turn)
    while isinstance(action := next_action("", history), Call):
        history.append(Step(*action, (await rollout.post(*action)).decode()))
        await asyncio.sleep(turn)
    verdict = await rollout.verify(response(action))
    check_reward(verdict["reward"], pytest.approx(true_reward(TASKS[index])))
