import asyncio
import itertools

import pytest

from broker.episodes import BrokerError, Output, Verdict
from broker.sources.check.trial import trial
from tests.sources.tally import Tally, returning, tally_with


async def test_a_sound_source_reports_its_splits_tools_verdict_and_timings():
    report = await trial(Tally(), split="train", index=1, timeout=60)
    assert report.ok
    assert report.lines()[:5] == [
        "splits   train (2), test (1)",
        "task     train[1] second",
        "tools    add",
        'call     add {"amount":1} -> 1',
        "verdict  reward 0.5; components half=0.5",
    ]
    assert list(report.timings) == ["open", "deploy", "call", "score", "close"]
    assert "looks deterministic" in report.lines()[-1]
    assert "no proof" in report.lines()[-1]


async def test_outputs_that_differ_between_plays_are_reported_and_are_no_failure():
    numbers = itertools.count()

    async def call(self, tool, arguments):
        return Output(str(next(numbers)))

    report = await trial(tally_with(call=call), timeout=60)
    assert report.ok
    assert "not deterministic: two plays of the same calls differed in the output of add" in report.lines()[-1]


async def crash(self, *_):
    raise KeyError("two\nlines")


async def hang(self, *_):
    await asyncio.Future()


@pytest.mark.parametrize(
    ("source", "options", "problem"),
    [
        (Tally(), {"split": "valid"}, 'no split "valid". It has: train, test.'),
        (Tally(), {"index": 2}, "no index 2"),
        (tally_with(call=crash), {}, "call raised KeyError"),
        (tally_with(score=hang), {"timeout": 0.05}, "score took over 0.05 s."),
        (tally_with(score=returning(Verdict.masked("judge_failed", "no\nkey"))), {}, "masked (judge_failed): no key"),
        (tally_with(score=returning(Verdict(1, {"a": 2}))), {}, "do not add up"),
    ],
)
async def test_what_is_wrong_takes_one_line_and_everything_is_closed(source, options, problem):
    report = await trial(source, **{"timeout": 60} | options)
    assert not report.ok
    assert problem in report.lines()[-1]
    assert (source.open_episodes, source.closed) == (0, True)


async def test_a_source_that_cannot_open_reports_only_that():
    class Absent(Tally):
        async def open(self):
            raise BrokerError("no server. Start one.")

    assert (await trial(Absent(), timeout=60)).lines() == ["problem  no server. Start one."]


async def test_what_differs_between_any_two_plays_is_not_held_against_the_lanes():
    numbers = itertools.count()

    async def call(self, tool, arguments):
        return Output(str(next(numbers)))

    report = await trial(tally_with(call=call), timeout=60)
    report.compare_with_episode_api(await trial(tally_with(call=call), timeout=60))
    assert report.ok
    assert "apart from what differs between any two plays (the output of add)" in report.lines()[-1]


async def test_a_play_that_fails_only_through_the_episode_api_is_a_problem():
    report = await trial(Tally(), timeout=60)
    report.compare_with_episode_api(await trial(tally_with(score=crash), timeout=60))
    assert report.problems[0].startswith("through the episode API, score raised KeyError")
