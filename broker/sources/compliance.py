"""The compliance suite: what every source must do, as checks that need no test framework. With pytest:

    @pytest.mark.parametrize("check", CHECKS)
    async def test_my_source(check):
        await run_check(check, MySource())

In return, a source may rely on this from every worker:

- It runs on asyncio's own loop, in the main thread, and `asyncio.to_thread` always finds a thread.
- It may fork, and use `multiprocessing` and subprocesses. Its children handle signals as those of any Python program.
- Printing never fails, and standard input is empty.
- Whatever an episode's operations or tasks raise, `SystemExit` included, masks that episode and no other.
- A worker in which threads are stuck, or whose memory has grown, is replaced between episodes.

A check holds at most two episodes at once, and the task that it plays must be deterministic.
"""

import asyncio
import contextlib
import math
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from broker.console.text import describe
from broker.episodes import Catalog, EpisodeFailed, Output, Task, TaskIndex, Tool, Verdict, why_uncallable
from broker.rows.first_observation import lists_tasks_without_prompts
from broker.sources import script
from broker.sources.protocol import BadArguments, Episode, Source, SourceFull
from broker.sources.reward import adding_up
from broker.sources.script import Call

__all__ = ["CHECKS", "NotCompliant", "Subject", "run_check"]

T = TypeVar("T")
_RETRY_SECONDS = 0.1
_WORKERS_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class NotCompliant(AssertionError):
    """The source broke a rule. The message says which."""


@dataclass(frozen=True)
class Subject:
    """An open source, and what to play on it. One subject can serve every check."""

    source: Source
    catalog: Catalog
    row: bytes = b""
    """The row to play, if the source takes whole rows. Otherwise its first task is played."""
    calls: Sequence[Call] = ()
    """Calls that change the episode's state and then show it. By default each tool is called once."""

    @property
    def task(self) -> Task:
        return script.choose_task(self.catalog, Task("", 0, row=self.row))

    @contextlib.asynccontextmanager
    async def episode(self) -> AsyncIterator[Episode]:
        while True:
            try:
                episode = await _apart(self.source.start(self.task))
                break
            except SourceFull:
                await asyncio.sleep(_RETRY_SECONDS)
        try:
            yield episode
        finally:
            await _apart(episode.close())

    async def play(self, episode: Episode, calls: Sequence[Call] = ()) -> list[tuple[Call, Output]]:
        calls = calls or self.calls or script.example_calls(episode.tools)
        return [(call, await _apart(self._send(episode, *call))) for call in calls]

    async def score(self, episode: Episode, played: Sequence[tuple[Call, Output]] = ()) -> Verdict:
        return await _apart(episode.score(script.answer(self.task, played)))

    async def _send(self, episode: Episode, name: str, arguments: bytes) -> Output:
        """Makes a call as a worker would."""
        if not self.catalog.any_tool and all(tool.name != name for tool in episode.tools):
            return Output.unknown_tool(name)
        try:
            return await episode.call(name, arguments)
        except BadArguments as mistake:
            return Output(str(mistake), is_error=True)


Check = Callable[[Subject], Awaitable[None]]


async def run_check(
    check: Check, source: Source, *, row: bytes = b"", calls: Sequence[Call] = (), timeout: float = 300
) -> None:
    """Opens `source`, runs one of `CHECKS` on it and closes it. Raises `NotCompliant` if the check fails."""
    try:
        async with asyncio.timeout(timeout) as clock:
            catalog = await source.open()
            try:
                await check(Subject(source, catalog, row, calls))
            finally:
                await source.close()
    except EpisodeFailed as failed:
        raise NotCompliant(f"the episode failed ({failed.failure.kind}): {failed.failure.reason}") from failed
    except TimeoutError:
        if not clock.expired():
            raise
        raise NotCompliant(f"the check took over {timeout:g} s: the source hangs, or stays full.") from None


def check_catalog(catalog: Catalog) -> None:
    if catalog.whole_rows == bool(catalog.tasks) and not lists_tasks_without_prompts(catalog):
        raise NotCompliant("a catalog must either list tasks or set whole_rows.")
    for split, tasks in TaskIndex(catalog).splits.items():
        if not split:
            raise NotCompliant("a task has no split.")
        if len({task.index for task in tasks}) < len(tasks):
            raise NotCompliant(f'two tasks of split "{split}" have the same index.')


def check_tools(tools: Sequence[Tool]) -> None:
    names = [tool.name for tool in tools]
    for tool in tools:
        if problem := why_uncallable(tool.name, by_gym=True):
            raise NotCompliant(problem)
        if names.count(tool.name) > 1:
            raise NotCompliant(f"two tools are named {tool.name!r}.")
        if tool.parameters.get("type", "object") != "object":
            raise NotCompliant(f"the parameters of {tool.name!r} are not an object's schema.")


def check_verdict(verdict: Verdict) -> None:
    if verdict.failure is not None:
        if verdict.reward or verdict.components:
            raise NotCompliant("a masked verdict has a reward.")
        if not (verdict.failure.kind and verdict.failure.reason):
            raise NotCompliant("a masked verdict needs a kind and a reason.")
        return
    if not all(map(math.isfinite, [verdict.reward, *verdict.components.values(), *verdict.scores.values()])):
        raise NotCompliant(f"the verdict has a number that is not finite: {verdict}")
    parts = {name: float(part) for name, part in verdict.components.items()}
    if adding_up(parts, float(verdict.reward)) is None:
        raise NotCompliant(f"the components {dict(verdict.components)} do not add up to the reward {verdict.reward}.")


async def the_catalog_is_well_formed(subject: Subject) -> None:
    check_catalog(subject.catalog)


async def tools_are_well_formed_and_an_episode_closes_unscored(subject: Subject) -> None:
    async with subject.episode() as episode:
        check_tools(episode.tools)


async def scoring_gives_a_finite_reward_that_adds_up_or_a_mask(subject: Subject) -> None:
    async with subject.episode() as episode:
        check_verdict(await subject.score(episode))


async def the_policys_mistakes_are_answered_and_scored(subject: Subject) -> None:
    async with subject.episode() as episode:
        unknown = await subject.play(episode, [("no_such_tool", b"{}")])
        names = [tool.name for tool in episode.tools]
        mistakes = [(name, arguments) for name in names for arguments in (b"{not json", b"[1]", b'{"no_such": 1}')]
        try:
            played = [*unknown, *await subject.play(episode, mistakes)]
        except Exception as error:
            raise NotCompliant(f"bad arguments failed the episode: {error!r}. Raise BadArguments.") from error
        verdict = await subject.score(episode, played)
        if failure := verdict.failure:
            raise NotCompliant(f"the policy's mistakes were masked ({failure.kind}): {failure.reason}")


async def episodes_do_not_share_state(subject: Subject) -> None:
    async with subject.episode() as first, subject.episode() as second:
        played = [await subject.play(first), await subject.play(second)]
        for (call, mine), (_, theirs) in zip(*played, strict=True):
            if mine != theirs:
                raise NotCompliant(f"{call[0]} answered {mine.text!r:.200}, but in a twin episode {theirs.text!r:.200}")
        one = await subject.score(first, played[0])
        other = await subject.score(second, played[1])
        if one.reward != other.reward or bool(one.failure) != bool(other.failure):
            raise NotCompliant(f"twin episodes made the same calls, and ended in {one} and {other}.")


async def a_cancelled_start_ends_and_leaves_the_source_usable(subject: Subject) -> None:
    for seconds in (0, 0.002, 0.05):  # before, and at two depths into, the deploy
        starting = asyncio.create_task(subject.source.start(subject.task))
        try:
            await asyncio.wait([starting], timeout=seconds)
        finally:
            cancelled = starting.cancel()
        [outcome] = await asyncio.gather(starting, return_exceptions=True)
        if isinstance(outcome, Episode):
            await outcome.close()
        if cancelled and not starting.cancelled():
            raise NotCompliant(f"a cancelled start gave {outcome!r}. Let the CancelledError through.")
    async with subject.episode() as episode:
        await subject.play(episode)


async def an_episode_leaves_the_process_as_it_found_it(subject: Subject) -> None:
    before = _shared_by_all_episodes()

    def compare(step: str) -> None:
        for name, value in _shared_by_all_episodes().items():
            if value != before[name]:
                raise NotCompliant(f"{step} changed {name}, which all episodes share. Put it back, or use a child.")

    async with subject.episode() as episode:
        compare("the deploy")
        played = await subject.play(episode)
        compare("a call")
        await subject.score(episode, played)
        compare("scoring")
    compare("closing")


CHECKS: Sequence[Check] = (
    the_catalog_is_well_formed,
    tools_are_well_formed_and_an_episode_closes_unscored,
    scoring_gives_a_finite_reward_that_adds_up_or_a_mask,
    the_policys_mistakes_are_answered_and_scored,
    episodes_do_not_share_state,
    a_cancelled_start_ends_and_leaves_the_source_usable,
    an_episode_leaves_the_process_as_it_found_it,
)


def _shared_by_all_episodes() -> dict[str, object]:
    alarm_in, _ = signal.getitimer(signal.ITIMER_REAL)
    return {
        "the working directory": os.getcwd(),
        "the alarm": alarm_in > 0,
        "sys.stdout": sys.stdout,
        "sys.stderr": sys.stderr,
        **{f"the handler of {number.name}": signal.getsignal(number) for number in _WORKERS_SIGNALS},
    }


async def _apart(operation: Coroutine[Any, Any, T]) -> T:
    """Runs `operation` in a task of its own, since a source may not count on having just one."""
    return await asyncio.create_task(_without_exit(operation))


async def _without_exit(operation: Coroutine[Any, Any, T]) -> T:
    """A worker would mask the episode. Here it would end the loop, and the test run with it."""
    try:
        return await operation
    except SystemExit as error:
        raise NotCompliant(f"the source raised {describe(error)}, which masks an episode.") from error
