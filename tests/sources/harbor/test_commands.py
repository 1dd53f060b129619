"""`check`, `build`, `export` and `serve`, as users run them."""

import asyncio
import json
import re
from pathlib import Path

import pytest

from broker.client import Client
from tests.sources.harbor.tasks import DOCKERFILE, EXAMPLE, SOLVE, pays, write_task
from tests.stack import Rollout, until_usage

pytestmark = pytest.mark.usefixtures("container_cache")

UNBUILDABLE = {"environment/Dockerfile": DOCKERFILE + "RUN echo no such package; false"}


async def check_all(stack, folder, *flags):
    """Its status and output, less the progress that it logs on a slow host."""
    status, output = await stack.run("episode-broker", "check", f"harbor:{folder}", "--all", *flags, patience=600)
    return status, re.sub(r"(?m)^\d+ of \d+ tasks, \d+ at fault\n", "", output)


async def test_check_all_finds_the_example_sound_and_lists_each_kind_of_fault(stack, tasks):
    assert await check_all(stack, EXAMPLE) == (0, "sound: 4\n")

    write_task(tasks / "faulty/free", test=pays(1))
    write_task(tasks / "faulty/wrong", files={"tests/expected": "43\n"}, test="echo 43 is not 42\n" + pays(0))
    write_task(tasks / "faulty/unbuilt", files=UNBUILDABLE)
    write_task(tasks / "faulty/silent", test="echo \x1b[2J")
    write_task(tasks / "faulty/open", files={"solution/solve.sh": None})
    status, output = await check_all(stack, tasks, "--split=faulty")
    assert status == 1
    assert [line.partition(":")[0] for line in output.splitlines()] == [
        "pay nothing untouched, and have no solution to try",
        *("pay for nothing", "  free"),
        *("fail their own solution", "  wrong"),
        *("are masked", "  silent"),
        *("do not build", "  unbuilt"),
    ]
    assert "reward 0. 43 is not 42" in output and "no such package" in output and "\x1b" not in output


async def test_build_goes_on_past_a_task_that_fails(stack, tasks, tmp_path):
    write_task(tasks / "first", files=UNBUILDABLE)
    write_task(tasks / "plain", files={"environment/Dockerfile": f"FROM python:3.13-slim\nENV MADE_IN={tmp_path}"})
    saved = Path(stack.environment["XDG_CACHE_HOME"], "episode-broker/images")
    before = set(saved.glob("*/image"))
    status, output = await stack.run("episode-broker", "build", f"harbor:{tasks}")
    assert status == 1 and "1 task did not build. first/environment/Dockerfile: its build failed" in output
    assert set(saved.glob("*/image")) - before


async def test_an_export_of_thousands_builds_and_starts_none(stack, tmp_path):
    for number in range(2000):
        write_task(tmp_path / f"root/many/{'train' if number % 10 else 'eval'}/{number:04}", files=UNBUILDABLE)
    status, output = await stack.run("gym-facade", "export", f"harbor:{tmp_path}/root/many", tmp_path / "root")
    assert status == 0 and "2000 in all, 200 in eval, 1800 in train" in output, output
    server = tmp_path / "root/resources_servers/many"
    row = json.loads((server / "data/train.jsonl").read_text().splitlines()[0])
    assert (row["task_id"], [tool["name"] for tool in row["responses_create_params"]["tools"]]) == ("0001", ["bash"])
    assert "harbor:./../../many" in (server / "configs/many.yaml").read_text()


async def test_tests_that_hang_for_longer_than_the_brokers_timeout_buy_no_mask_and_are_in_the_transcript(stack, tasks):
    write_task(tasks / "plain", "verifier.timeout_sec = 4", test="echo comparing\ncat /app/answer\n" + pays(0))
    broker = await stack.broker("--call-timeout=1", "--command-timeout=2", source=f"harbor:{tasks}")
    async with Client(broker.address) as client, client.play(split="all") as episode:
        assert "killed after 2 s" in (await episode.call("bash", {"command": "mkfifo answer; cat answer"})).text
        verdict = await episode.verify()
    assert (verdict.failure, verdict.reward) == (None, 0)
    _, shown = await stack.run("episode-broker", "episodes", episode.id, f"--broker={broker.address}")
    assert [line.strip() for line in shown.splitlines()[-4:-1]] == [
        "the tests ended with:",
        "comparing",
        "[Killed after 4 s.]",
    ]


async def test_512_episodes_play_at_once_with_every_reward_right(stack, session, tasks):
    count = 512
    broker = await stack.broker(f"--capacity={count}", source=f"harbor:{tasks}")
    facade = await stack.facade(broker, "--max-held=0")
    params = {"input": "Write the answer.", "tools": [{"type": "function", "name": "bash"}]}
    row = {"responses_create_params": params, "split": "all", "index": 0}
    all_open = asyncio.Barrier(count)

    async def play(number):
        rollout = await Rollout(session, facade, row).seed()
        await rollout.call("bash", {"command": f"own={number}"})
        await all_open.wait()
        for _ in range(6):
            assert await rollout.call("bash", {"command": "echo $own > own; cat own"}) == str(number)
        await rollout.call("bash", {"command": SOLVE if number % 3 else "true"})
        verdict = await rollout.verify()
        return verdict["failure_reason"], verdict["reward"]

    assert await asyncio.gather(*map(play, range(count))) == [(None, bool(number % 3)) for number in range(count)]
    await until_usage(broker, held_slots=0)
    assert not [path for path in stack.folder.glob("state/**/containers/*") if path.is_dir()]
