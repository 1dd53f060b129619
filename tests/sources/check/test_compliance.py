"""The suite passes a sound source and fails each broken one. The built-in sources run it in their own tests."""

import asyncio
import contextlib
import json
import math
import os
import sys

import pytest

from broker.episodes import Catalog, Failure, Output, Task, Tool, Verdict
from broker.sources import SourceFull, compliance
from broker.sources.compliance import CHECKS, NotCompliant, run_check
from broker.sources.spec import SourceSpec
from tests.sources.tally import ADD, Tally, returning, tally_with


@pytest.mark.parametrize("check", CHECKS)
async def test_a_python_source_is_compliant_and_is_left_closed(check, tmp_path):
    source = SourceSpec("python:tests.sources.tally:Tally").load(tmp_path)
    await run_check(check, source)
    assert (source.open_episodes, source.closed) == (0, True)


class Twice(Tally):
    open = returning(Catalog([Task("train", 0), Task("train", 0)]))


class Uncancellable(Tally):
    """Its start ends only once it is cancelled."""

    async def start(self, task):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()
        return await super().start(task)


class LeaksItsOnlySlot(Tally):
    taken = False

    async def start(self, task):
        if self.taken:
            raise SourceFull
        self.taken = True
        await asyncio.Future()


async def trusting_call(self, tool, arguments):
    return Output(str(json.loads(arguments)["amount"]))


async def shared_call(self, tool, arguments):
    self.source.total = getattr(self.source, "total", 0) + 1
    return Output(str(self.source.total))


async def exiting_call(self, tool, arguments):
    sys.exit(2)


async def wandering_call(self, tool, arguments):
    os.chdir("..")
    return Output("moved")


CATALOG = compliance.the_catalog_is_well_formed
TOOLS = compliance.tools_are_well_formed_and_an_episode_closes_unscored
SCORING = compliance.scoring_gives_a_finite_reward_that_adds_up_or_a_mask
MISTAKES = compliance.the_policys_mistakes_are_answered_and_scored
ISOLATION = compliance.episodes_do_not_share_state
CANCELLING = compliance.a_cancelled_start_ends_and_leaves_the_source_usable
PROCESS = compliance.an_episode_leaves_the_process_as_it_found_it
BROKEN = [
    (CATALOG, Twice(), "the same index"),
    (TOOLS, tally_with(tools=[Tool("why?")]), "URL's path"),
    (TOOLS, tally_with(tools=[Tool("verify")]), "Gym's routes"),
    (TOOLS, tally_with(tools=[ADD, ADD]), "two tools"),
    (SCORING, tally_with(score=returning(Verdict(math.nan))), "not finite"),
    (SCORING, tally_with(score=returning(Verdict(1, {"a": 0.5}))), "do not add up"),
    (SCORING, tally_with(score=returning(Verdict(1, failure=Failure("a", "b")))), "masked verdict has a reward"),
    (MISTAKES, tally_with(call=trusting_call), "Raise BadArguments"),
    (MISTAKES, tally_with(score=returning(Verdict.masked("a", "b"))), "mistakes were masked"),
    (MISTAKES, tally_with(call=exiting_call), "raised SystemExit: 2"),
    (PROCESS, tally_with(call=wandering_call), "a call changed the working directory"),
    (ISOLATION, tally_with(call=shared_call), "twin episode"),
    (CANCELLING, Uncancellable(), "Let the CancelledError through"),
]


@pytest.mark.parametrize(("check", "source", "cause"), BROKEN, ids=[cause for *_, cause in BROKEN])
async def test_a_broken_source_fails_with_the_cause(check, source, cause, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NotCompliant, match=cause):
        await run_check(check, source)
    assert (source.open_episodes, source.closed) == (0, True)


class RunsOn(Tally):
    open = returning(Catalog([Task("train", 7, 17), Task("test", 8, 18)]))


@pytest.mark.parametrize(
    ("check", "source"),
    [
        (CATALOG, RunsOn()),
        (TOOLS, RunsOn()),
        (TOOLS, tally_with(tools=[Tool("math.add")])),
        (SCORING, tally_with(score=returning(Verdict(0.7000000476837158, {"a": 0.3, "b": 0.4})))),
    ],
)
async def test_ordinary_data_that_a_worker_takes_is_compliant(check, source):
    await run_check(check, source)


async def test_a_source_that_leaks_a_slot_when_cancelled_fails():
    with pytest.raises(NotCompliant, match="stays full"):
        await run_check(CANCELLING, LeaksItsOnlySlot(), timeout=0.3)
