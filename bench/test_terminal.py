"""An episode of one of Harbor's tasks through facade, broker and worker, beside the same commands under Podman."""

import os
import shlex
from functools import partial
from pathlib import Path

import pytest

from bench.family import in_turn, measure_whole
from bench.load import Rollout, check_reward, repeat
from bench.podman import podman
from bench.transcripts import response, row
from tests.sandbox.container.images import cache_with_base
from tests.sources.harbor.tasks import SOLVE, write_task
from tests.stack import gym_session

AT_ONCE = 32
COMMANDS = (
    "pwd",
    "ls /usr",
    "cat /etc/os-release",
    "mkdir -p /app/notes",
    "grep -c root /etc/passwd",
    SOLVE,
    "wc -c /app/answer",
    "cat /app/answer",
)
TEST = "def test_answer():\n    assert open('/app/answer').read() == '42\\n'\n"
RUN_TEST = "pytest -q /tests/test_answer.py && echo 1 > /logs/verifier/reward.txt"
TESTS_IN_PLACE = (
    f"mkdir -p /tests /logs/verifier; echo {shlex.quote(TEST)} > /tests/test_answer.py; {RUN_TEST}; "
    "grep 1 /logs/verifier/reward.txt"
)
"""The peers' tests run in the model's own container, as one more command."""


def with_execs(commands):
    execs = [f"$podman exec $id bash -c {shlex.quote(command)}" for command in commands]
    return "\n".join(["id=$($run --detach $image sleep infinity)", *execs, "$podman rm --force --time=0 $id"])


def with_one_shell(commands):
    return f"echo {shlex.quote(chr(10).join(commands))} | $run --rm --interactive $image bash -e"


@pytest.fixture(scope="module")
def served(trial, shared_arena):
    """Our contender, and an archive of its image."""
    stack = shared_arena.stack
    stack.environment |= cache_with_base(stack.folder / "cache", os.environ)
    task = write_task(stack.folder / "task", files={"tests/test_answer.py": TEST}, test=RUN_TEST)

    async def start():
        status, output = await stack.run("episode-broker", "build", f"harbor:{task}", patience=600)
        assert status == 0, output
        ours = await shared_arena.ours(AT_ONCE, "--network=none", source=f"harbor:{task}")
        async with gym_session() as session:
            await play(session, ours, is_tested=True)  # which starts the worker's engine
        return ours

    ours = trial.runner.run(start())
    [archive] = Path(stack.environment["XDG_CACHE_HOME"]).glob("episode-broker/images/*/image")
    return ours, archive


async def play(session, contender, is_tested):
    rollout = Rollout(session, contender, row("all", 0, "task", ["bash"]))
    await rollout.seed()
    outputs = [await rollout.post("bash", {"command": command}) for command in COMMANDS]
    assert outputs[-1] == b"42"
    if is_tested:
        check_reward((await rollout.verify(response()))["reward"], 1)
    else:
        await rollout.abandon()


async def through_the_facade(contender, is_tested, at_once, seconds):
    async with gym_session() as session:
        load = repeat(lambda _: play(session, contender, is_tested), at_once, seconds)
        return await measure_whole(contender.meter, load)


@pytest.mark.parametrize("is_tested", [False, True], ids=["unscored", "tested"])
def test_terminal(trial, benchmark, served, opened, is_tested):
    ours, archive = served
    commands = (*COMMANDS, TESTS_IN_PLACE) if is_tested else COMMANDS
    peers = {
        **trial.start(podman_exec=partial(podman, opened, archive, with_execs(commands))),
        **trial.start(podman_shell=partial(podman, opened, archive, with_one_shell(commands))),
    }
    counts = {"podman_exec": 3, "podman_shell": 12}
    plays = {name: partial(in_turn, *peer, trial.size(counts[name], 1)) for name, peer in peers.items()}
    for name, at_once in {"ours": trial.size(AT_ONCE, 2), "ours_alone": 1}.items():
        plays[name] = partial(through_the_facade, ours, is_tested, at_once, trial.size(3, 0))
    trial.compare(benchmark, plays, lambda play: play())
