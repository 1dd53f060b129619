"""Whether a task's reward means anything: it is played untouched, and with its own solution."""

import asyncio
from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import NamedTuple

import orjson

from broker.episodes import TEST_OUTPUT, Answer, BrokerError, EpisodeFailed, Verdict
from broker.sources.harbor.episode import HarborEpisode
from broker.sources.harbor.source import HarborSource
from broker.sources.harbor.task import HarborTask, Lacking


class Outcome(StrEnum):
    SOUND = "sound"
    UNSOLVED = "pay nothing untouched, and have no solution to try"
    PAYS_FOR_NOTHING = "pay for nothing"
    SOLUTION_FAILS = "fail their own solution"
    MASKED = "are masked"
    NOT_BUILT = "do not build"

    @property
    def is_fault(self) -> bool:
        return self not in (Outcome.SOUND, Outcome.UNSOLVED)


class Finding(NamedTuple):
    task: str
    outcome: Outcome
    detail: str = ""


async def audit(source: HarborSource, task: HarborTask) -> list[Finding]:
    """At least one."""
    plays = [_play(source, task, lambda episode: episode.score(Answer()))]
    if all(step.solution for step in task.steps):
        plays.append(_play(source, task, HarborEpisode.score_solution))
    try:
        untouched, *solved = await asyncio.gather(*plays)
    except BrokerError as error:
        return [Finding(task.name, Outcome.NOT_BUILT, str(error))]
    if failure := next((each.failure for each in (untouched, *solved) if each.failure), None):
        return [Finding(task.name, Outcome.MASKED, failure.reason)]
    faults = []
    if untouched.reward > 0:
        faults.append(Finding(task.name, Outcome.PAYS_FOR_NOTHING, f"reward {untouched.reward:g}"))
    full = sum(weight for weight in source.reward.weights.values() if weight > 0) or 1.0
    if solved and round(solved[0].reward, 9) < round(full, 9):
        ending = " ".join(orjson.loads(solved[0].extra)[TEST_OUTPUT].split())[-200:]
        faults.append(Finding(task.name, Outcome.SOLUTION_FAILS, f"reward {solved[0].reward:g}. {ending}"))
    return faults or [Finding(task.name, Outcome.SOUND if solved else Outcome.UNSOLVED)]


async def _play(
    source: HarborSource, task: HarborTask, score: Callable[[HarborEpisode], Awaitable[Verdict]]
) -> Verdict:
    try:
        episode = await source.play(task)
        try:
            return await score(episode)
        finally:
            await episode.close()
    except EpisodeFailed as failed:
        return Verdict(failure=failed.failure)
    except OSError as error:
        return Verdict.masked("", str(error))
    except Lacking as lack:
        return Verdict.masked("", f"its solution needs {lack}.")
