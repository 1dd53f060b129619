"""Small tasks in Harbor's format, and ways to play them."""

import contextlib
import json

import orjson

from broker.episodes import TEST_OUTPUT, Answer
from broker.sources.harbor.listing import read_splits
from examples.policy import Call
from tests.sandbox.fork.images import write_files
from tests.stack import ROOT

EXAMPLE = ROOT / "examples/terminal"
IF_INSIDE = '[ "$(tr -d "\\0" </proc/1/cmdline) $HOSTNAME" = "/dev/init-P sandbox" ] && '
DOCKERFILE = """\
FROM python:3.13-slim
RUN pip install --no-cache-dir pytest==8.4.1 && useradd --create-home developer && mkdir -m 777 /app
WORKDIR /app
"""
SOLVE = "echo 42 > /app/answer"
COMPARES = """\
#!/bin/bash
if diff /tests/expected /app/answer; then echo 1; else echo 0; fi > /tmp/said
tail -1 /tmp/said > /logs/verifier/reward.txt
"""


def write_task(folder, toml="", files=(), test=COMPARES):
    """By default it pays for `SOLVE`. A file whose text is None is left out."""
    usual = {
        "task.toml": toml,
        "instruction.md": "Write the answer.\n",
        "environment/Dockerfile": DOCKERFILE,
        "tests/test.sh": test,
        "tests/expected": "42\n",
        "solution/solve.sh": SOLVE,
    }
    write_files(folder, {name: text for name, text in (usual | dict(files)).items() if text is not None})
    return folder


def pays(expression):
    return f"#!/bin/bash\necho {expression} > /logs/verifier/reward.txt\n"


PAY_ANSWER = pays("$(cat /app/answer || echo 0)")


@contextlib.asynccontextmanager
async def playing(source, name):
    episode = await source.play(next(task for task in source.splits["all"] if task.name == name))
    try:
        yield episode
    finally:
        await episode.close()


async def bash(episode, command):
    return (await episode.call("bash", json.dumps({"command": command}).encode())).text


async def verdict_after(source, name, *commands):
    async with playing(source, name) as episode:
        for command in commands:
            await bash(episode, command)
        return await episode.score(Answer())


async def reward_after(source, name, *commands):
    verdict = await verdict_after(source, name, *commands)
    assert verdict.failure is None
    return verdict.reward


def output_of(verdict):
    return orjson.loads(verdict.extra)[TEST_OUTPUT]


def solver(prompt, history):
    """A scripted model that does what the example's solutions do, and for any other prompt nothing."""
    steps = next((task.steps for task in read_splits(EXAMPLE)["all"] if task.steps[0].instruction == prompt), [])
    calls = []
    for step in steps:
        calls += [Call("bash", {"command": (step.solution / "solve.sh").read_text()}), Call("end_turn", {})]
    return calls[len(history)] if len(history) < len(calls) - 1 else "Done."
