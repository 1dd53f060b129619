"""Plays one task of a broker's only bundle twice, with made-up arguments. Whatever the source does ends in a report."""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any, TypeVar

from broker.cli.trial_report import Playthrough, TrialReport
from broker.client import Client, Episode
from broker.episodes import BrokerError, Catalog, EpisodeFailed, Task, Tool
from broker.parsing import exact_json
from broker.rows.first_observation import OBSERVE, RESET, observe_tool_among, reset_of
from broker.rows.row import Row
from broker.sources import script
from broker.sources.compliance import NotCompliant, check_catalog, check_tools, check_verdict

T = TypeVar("T")

_IN_GROUPS = "the source scores only whole groups, so one play would wait for ever. Serve it, and play a group."
_POLL_INTERVAL = 0.01


async def trial(address: str, wanted: Task, *, is_openenv: bool = False, timeout: float) -> TrialReport:
    """Each step has `timeout` seconds."""
    async with Client(address) as client:
        _, catalog = await client.describe()
        report = TrialReport(catalog)
        try:
            check_catalog(catalog)
            if catalog.in_groups:
                raise BrokerError(_IN_GROUPS)
            choose = _observed_task if is_openenv and catalog.whole_rows else script.choose_task
            report.task = choose(catalog, wanted)
            run = _Trial(client, report, timeout)
            await run.play(report.task)
            if report.ok:
                await run.play(report.task)
        except (BrokerError, NotCompliant) as error:
            report.problems.append(str(error))
    if not report.ok and report.task and report.task.row and not wanted.row:
        played = "a row with only a seed" if is_openenv else "an empty row"
        report.problems.append(f"{played} was played. Give a real one with --rows FILE.")
    return report


def _observed_task(catalog: Catalog, wanted: Task) -> Task:
    """For an OpenEnv server of whole rows: the row, or one as an export writes it, asking for the first observation."""
    place = Task("", wanted.index)
    if catalog.tasks and not wanted.row:
        place = script.choose_task(replace(catalog, whole_rows=False), wanted)
    fields = Row.parse(wanted.row).data if wanted.row else {RESET: reset_of(place, {})}
    return Task(place.split, place.index, row=exact_json.dumps(fields | {OBSERVE: True}))


class _Trial:
    def __init__(self, client: Client, report: TrialReport, timeout: float) -> None:
        self._client = client
        self._report = report
        self._timeout = timeout

    async def play(self, task: Task) -> None:
        async with self._client.play(split=task.split, index=task.index, row=task.row) as episode:
            tools = await self._step("deploy", self._tools_once_deployed(episode))
            try:
                await self._call_and_score(episode, task, tools)
            finally:
                try:
                    await self._step("close", self._tear_down(episode))
                except BrokerError as error:  # it must not hide what went wrong before
                    self._report.problems.append(str(error))

    async def _call_and_score(self, episode: Episode, task: Task, tools: list[Tool]) -> None:
        observe = observe_tool_among(tools)
        play = Playthrough([tool for tool in tools if tool is not observe])
        self._report.plays.append(play)
        check_tools(tools)
        if observe:
            first = await self._step("call", episode.call(observe.name), timed=False)
            play.first_observation = first.text
        for call in script.example_calls(self._report.plays[0].tools):
            output = await self._step("call", episode.call(*call))
            play.calls.append((call, output))
        answer = script.answer(task, play.calls)
        verdict = await self._step("score", episode.verify(answer.reply, request=answer.request))
        if failure := verdict.failure:
            raise BrokerError(f"the episode was masked ({failure.kind}): {failure.reason}")
        play.verdict = verdict
        check_verdict(verdict)

    async def _step(self, name: str, operation: Awaitable[T], *, timed: bool = True) -> T:
        began = time.perf_counter()
        try:
            result = await asyncio.wait_for(operation, self._timeout)
        except TimeoutError:
            raise BrokerError(f"{name} took over {self._timeout:g} s.") from None
        except EpisodeFailed as failed:
            raise BrokerError(f"{name} failed ({failed.failure.kind}): {failed.failure.reason}") from None
        if timed:
            self._report.timings.setdefault(name, []).append(time.perf_counter() - began)
        return result

    async def _tools_once_deployed(self, episode: Episode) -> list[Tool]:
        """The broker would keep the episode waiting for as long as the source is full."""
        listing = asyncio.create_task(episode.tools())
        try:
            while not listing.done():
                if (await self._status())["source_full"]:
                    raise BrokerError("the source has no room for an episode just now. Try again when it is less busy.")
                await asyncio.wait([listing], timeout=10 * _POLL_INTERVAL)
            return listing.result()
        finally:
            listing.cancel()

    async def _tear_down(self, episode: Episode) -> None:
        episode.give_up()
        while any((await self._status())["usage"]["slots"].values()):
            await asyncio.sleep(_POLL_INTERVAL)

    async def _status(self) -> Any:
        return (await self._client.status())["bundles"][0]
