"""Trials against one real broker, whose source has a task for each thing that can go wrong."""

import asyncio
import itertools
from dataclasses import replace

import pytest

from broker.cli.trial import trial
from broker.episodes import Catalog, Output, Task, Tool, Verdict
from broker.sources import SourceFull
from tests.sources.tally import ADD, Tally, returning, tally_with
from tests.stack import PATIENCE, Stack, until, usage

NUMBERS = itertools.count()


async def count(self, tool, arguments):
    return Output(str(next(NUMBERS)))


async def crash(self, *_):
    raise KeyError("two\nlines")


async def hang(self, *_):
    await asyncio.Future()


CASES = {
    "sound": {},
    "unsteady": {"call": count},
    "deploy-raises": {"__init__": lambda *_: 1 / 0},
    "call-raises": {"call": crash},
    "score-raises": {"score": crash},
    "score-hangs": {"score": hang},
    "masked": {"score": returning(Verdict.masked("judge_failed", "no\nkey"))},
    "bad-sum": {"score": returning(Verdict(1, {"a": 2}))},
    "route-as-tool": {"tools": [Tool("verify")]},
    "tool-twice": {"tools": [ADD, ADD]},
}


class Cases(Tally):
    open = returning(Catalog([Task(name, 0, "only") for name in CASES]))

    async def start(self, task):
        return await tally_with(**CASES[task.split]).start(task)


class Full(Tally):
    async def start(self, task):
        raise SourceFull


class BadSumOfRows(Cases):
    """A worker does not demand that the components of whole rows add up."""

    open = returning(Catalog(whole_rows=True))

    async def start(self, task):
        return await super().start(replace(task, split="bad-sum"))


def serve(stack, source):
    return stack.broker("--workers=1", "--outage-timeout=0", source=f"python:tests.cli.test_trial:{source}")


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    shared = Stack(tmp_path_factory.mktemp("cases"))
    try:
        yield asyncio.run(serve(shared, "Cases"))
    finally:
        shared.close()


def trial_of(broker, split="", index=0, timeout=PATIENCE):
    return trial(broker.address, Task(split, index), timeout=timeout)


async def test_a_sound_source_reports_its_splits_tools_verdict_and_timings(broker):
    report = await trial_of(broker)
    assert report.ok
    assert report.lines()[0].startswith("splits   sound (1), unsteady (1), ")
    assert report.lines()[1:5] == [
        "task     sound[0] only",
        "tools    add",
        'call     add {"amount":1} -> 1',
        "verdict  reward 0.5; components half=0.5",
    ]
    assert list(report.timings) == ["deploy", "call", "score", "close"]
    assert "looks deterministic" in report.lines()[-1]
    assert "no proof" in report.lines()[-1]


async def test_outputs_that_differ_between_plays_are_reported_and_are_no_failure(broker):
    report = await trial_of(broker, "unsteady")
    assert report.ok
    assert "not deterministic: two plays of the same calls differed in the output of add" in report.lines()[-1]


@pytest.mark.parametrize(
    ("split", "index", "problem"),
    [
        ("valid", 0, 'no split "valid". It has: sound, unsteady, '),
        ("sound", 2, "no index 2"),
        ("call-raises", 0, "call failed (episode_broker:environment_error): a tool call raised KeyError"),
        ("masked", 0, "masked (judge_failed): no key"),
        ("bad-sum", 0, "the components add up to 2.0, not to 1.0."),
        ("route-as-tool", 0, "the name of one of Gym's routes"),
        ("tool-twice", 0, "two tools are named 'add'"),
    ],
)
async def test_what_is_wrong_takes_one_line_and_the_episode_is_torn_down(broker, split, index, problem):
    report = await trial_of(broker, split, index)
    assert len(report.problems) == 1
    assert problem in report.lines()[-1]
    assert (await usage(broker))["held_slots"] == 0


async def test_a_deploy_that_raises_is_a_problem(broker):
    [problem] = (await trial_of(broker, "deploy-raises")).problems
    assert problem.startswith("deploy failed (provider_unavailable): the deploy raised ZeroDivisionError")


async def test_a_step_that_hangs_is_named(broker):
    async def has_named_the_score():  # on a busy host, an earlier step may be the one to take that long
        return "score took over 0.3 s." in (await trial_of(broker, "score-hangs", timeout=0.3)).problems

    await until(has_named_the_score)


async def test_what_differs_between_any_two_plays_is_not_held_against_the_lanes(broker):
    report = await trial_of(broker, "unsteady")
    report.compare_with_episode_api(await trial_of(broker, "unsteady"))
    assert report.ok
    assert "apart from what differs between any two plays (the output of add)" in report.lines()[-1]


async def test_a_play_that_fails_only_through_the_episode_api_is_a_problem(broker):
    report = await trial_of(broker)
    report.compare_with_episode_api(await trial_of(broker, "score-raises"))
    [problem] = report.problems
    assert problem.startswith("through the episode API, the episode was masked (verifier_error): scoring raised Key")


async def test_a_full_source_is_not_waited_for(stack):
    [problem] = (await trial_of(await serve(stack, "Full"))).problems
    assert "no room for an episode" in problem


async def test_components_that_do_not_add_up_are_a_problem_with_whole_rows_too(stack):
    problem, advice = (await trial_of(await serve(stack, "BadSumOfRows"))).problems
    assert "do not add up" in problem
    assert advice == "an empty row was played. Give a real one with --rows FILE."
