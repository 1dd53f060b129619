import json
import runpy
import subprocess
import sys

import pytest

from examples import generate
from examples.policy import Step, next_action
from tests.bundles import WORKSHOP

Workshop = runpy.run_path(str(WORKSHOP / "envs/workshop/server.py"))["Workshop"]

# Plays the named tasks with the scripted policy through the source, in a process of its own as a worker would.
THROUGH_THE_SOURCE = """
import asyncio, json, sys
from pathlib import Path
from broker.episodes import Answer
from broker.sources.spec import SourceSpec
from examples.policy import Step, next_action

async def play(source, task):
    episode, history = await source.start(task), []
    try:
        while not isinstance(action := next_action(task.prompt, history), str):
            history.append(Step(*action, (await episode.call(action.tool, json.dumps(action.arguments).encode())).text))
        return task.task_id, (await episode.score(Answer(action))).reward
    finally:
        await episode.close()

async def main(scratch, *names):
    source = SourceSpec("examples/workshop", "local", "value").load(Path(scratch))
    tasks = [task for task in (await source.open()).tasks if task.split == "all" and task.task_id in names]
    print(json.dumps(dict(await asyncio.gather(*(play(source, task) for task in tasks)))))
    await source.close()

asyncio.run(main(*sys.argv[1:]))
"""


def policy_reward(seed):
    """The policy's reward by the workshop's rules alone."""
    day, shop, history = generate.problem(seed), Workshop(), []
    shop.change(day.jobs)
    while not isinstance(action := next_action("", history), str):
        if action.tool == "end_turn":
            shop.change({generate.RUSH: day.rush}, [day.outage])
            history.append(Step(*action, "News."))
        else:
            result = shop.call(*action)
            assert not result["isError"], result
            history.append(Step(*action, result["content"][0]["text"]))
    return sum(shop.jobs[name]["value"] for name in shop.bookings) / sum(job["value"] for job in shop.jobs.values())


def test_the_committed_tasks_are_what_the_generator_writes():
    paths = [*WORKSHOP.glob("tasks/*"), *WORKSHOP.glob("evals/*")]
    assert {str(path.relative_to(WORKSHOP)): path.read_text() for path in paths} == generate.files()


def test_every_task_has_a_schedule_that_books_every_job():
    for seed in range(generate.TASKS):
        day, shop = generate.problem(seed), Workshop()
        shop.change(day.jobs | {generate.RUSH: day.rush}, [day.outage])
        for job, (machine, start) in day.solution.items():
            shop.book(job, machine, start)
        assert shop.bookings.keys() == shop.jobs.keys()


def test_the_policy_earns_many_different_rewards():
    assert len({policy_reward(seed) for seed in range(generate.TASKS)}) >= 8


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"job": "z"}, "no job"),
        ({"machine": "mill"}, "runs only on"),
        ({"start": 0}, "must start"),
        ({"start": 9}, "end by"),
        ({"start": 2}, "busy with a"),
        ({"start": 6}, "is down"),
        ({"start": True}, "of type integer"),
    ],
)
def test_a_booking_against_the_rules_is_refused_with_the_reason(arguments, reason):
    job, shop = {"hours": 2, "ready": 1, "due": 10, "value": 1, "machines": ["lathe"]}, Workshop()
    shop.change({"a": job, "b": job}, [{"machine": "lathe", "start": 7, "end": 8}])
    shop.book("a", "lathe", 1)

    result = shop.call("book", {"job": "b", "machine": "lathe", "start": 3} | arguments)

    assert result["isError"] and reason in result["content"][0]["text"]
    assert list(shop.bookings) == ["a"]


def test_the_source_gives_the_rewards_of_agentenvs_own_episode_api(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    expected = {f"day-{seed:02}": policy_reward(seed) for seed in (0, 7, 19, 31)}

    def rewards(*command):
        return json.loads(subprocess.check_output([sys.executable, *command, *expected], cwd=WORKSHOP.parents[1]))

    assert rewards("-m", "examples.reference") == expected
    assert rewards("-c", THROUGH_THE_SOURCE, str(tmp_path / "scratch")) == expected
