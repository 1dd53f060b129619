"""`episode-broker check`: plays one task twice, and says what happened or what is wrong.

Whatever the source does ends in a report, and whatever was opened is closed.
"""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from broker.episodes import BrokerError, Catalog, EpisodeFailed, Output, Task, TaskIndex, Tool, Verdict
from broker.first_observation import observe_tool_among
from broker.sources.check import script
from broker.sources.check.compliance import catalog_problem, tools_problem, verdict_problem
from broker.sources.check.script import Call
from broker.sources.protocol import Source, SourceFull

T = TypeVar("T")

_IN_GROUPS = "the source scores only whole groups, so one play would wait for ever. Serve it, and play a group."


@dataclass
class Playthrough:
    tools: Sequence[Tool] | None = None
    first_observation: str | None = None
    """Only an OpenEnv server has one."""
    calls: list[tuple[Call, Output]] = field(default_factory=list)
    verdict: Verdict | None = None


@dataclass
class TrialReport:
    catalog: Catalog | None = None
    task: Task | None = None
    plays: list[Playthrough] = field(default_factory=list)
    timings: dict[str, list[float]] = field(default_factory=dict)
    """Seconds for each `open`, `deploy`, `call`, `score` and `close`."""
    lanes: str = ""
    """How a play through the episode API compared, for a task that takes the fast lane."""
    problems: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """The task was played and scored. A source need not be deterministic."""
        return not self.problems

    def compare_with_episode_api(self, other: "TrialReport") -> None:
        """Only what each lane gave twice alike can be held against the other."""
        if not other.ok:
            self.problems += [f"through the episode API, {problem}" for problem in other.problems]
            return
        unsteady = {*_differences(*self.plays), *_differences(*other.plays)}
        differences = [each for each in _differences(self.plays[0], other.plays[0]) if each not in unsteady]
        if differences:
            self.problems.append(f"the lanes differ in {', '.join(differences)}. Pass --episode-api, and report it.")
            return
        apart = f", apart from what differs between any two plays ({', '.join(sorted(unsteady))})" if unsteady else ""
        self.lanes = f"the episode API gave the same tools, outputs and scores{apart}, with {_means(other.timings)}"

    def lines(self) -> list[str]:
        rows: list[tuple[str, str]] = []
        if self.catalog is not None:
            rows.append(("splits", _splits(self.catalog)))
        if self.task is not None and self.task.split:
            rows.append(("task", f"{self.task.split}[{self.task.index}] {self.task.task_id}"))
        if self.task is not None and self.task.lane:
            rows.append(("lane", self.task.lane))
        if self.plays:
            rows += _described(self.plays[0])
        if self.timings:
            rows.append(("timings", _means(self.timings)))
        if len(self.plays) == 2 and self.plays[1].verdict is not None:
            rows.append(("replay", _determinism(*self.plays)))
        if self.lanes:
            rows.append(("lanes", self.lanes))
        rows += [("problem", problem) for problem in self.problems]
        return [f"{label:<8} {' '.join(text.split())}" for label, text in rows]


class _Stopped(Exception):
    """The trial cannot go on. The report says why."""


async def trial(
    source: Source,
    *,
    split: str = "",
    index: int = 0,
    task_id: str = "",
    digest: str = "",
    row: bytes = b"",
    is_openenv: bool = False,
    timeout: float,
) -> TrialReport:
    """Opens `source`, plays one task twice with made-up arguments, and closes it. Each step has `timeout` seconds."""
    run = _Trial(source, timeout)
    try:
        catalog = await run.step("open", source.open())
        run.report.catalog = catalog
        try:
            run.refuse(catalog_problem(catalog))
            run.refuse(_IN_GROUPS if catalog.in_groups else "")
            if is_openenv and catalog.whole_rows:
                task = script.observed_task(catalog, split, index, row)
            else:
                task = script.choose_task(catalog, split, index, row, task_id=task_id, digest=digest)
            run.report.task = task
            await run.play(catalog, task)
            await run.play(catalog, task)
        except BrokerError as error:
            run.refuse(str(error))
        finally:
            await run.step("shutdown", source.close(), timed=False)
    except _Stopped:
        if run.report.task is not None and run.report.task.row and not row:
            played = "a row with only a seed" if is_openenv else "an empty row"
            run.report.problems.append(f"{played} was played. Give a real one with --rows FILE.")
    return run.report


class _Trial:
    def __init__(self, source: Source, timeout: float) -> None:
        self.report = TrialReport()
        self._source = source
        self._timeout = timeout

    async def play(self, catalog: Catalog, task: Task) -> None:
        play = Playthrough()
        self.report.plays.append(play)
        episode = await self.step("deploy", self._source.start(task))
        try:
            observe = observe_tool_among(episode.tools)
            play.tools = [tool for tool in episode.tools if tool is not observe] if observe else episode.tools
            self.refuse(tools_problem(episode))
            if observe:
                first = await self.step("call", episode.call(observe.name, b"{}"), timed=False)
                play.first_observation = first.text
            for call in script.example_calls(self.report.plays[0].tools or ()):
                output = await self.step("call", script.send(episode, call, catalog))
                play.calls.append((call, output))
            play.verdict = await self.step("score", episode.score(script.answer(task, play.calls)))
        finally:
            await self.step("close", episode.close())
        self.refuse(verdict_problem(play.verdict))
        if failure := play.verdict.failure:
            self.refuse(f"the episode was masked ({failure.kind}): {failure.reason}")

    async def step(self, name: str, operation: Awaitable[T], *, timed: bool = True) -> T:
        began = time.perf_counter()
        try:
            async with asyncio.timeout(self._timeout) as clock:
                result = await operation
        except Exception as error:
            self.report.problems.append(
                f"{name} took over {self._timeout:g} s." if clock.expired() else _explained(name, error)
            )
            raise _Stopped from error
        if timed:
            self.report.timings.setdefault(name, []).append(time.perf_counter() - began)
        return result

    def refuse(self, problem: str) -> None:
        if problem:
            self.report.problems.append(problem)
            raise _Stopped


def _explained(step: str, error: Exception) -> str:
    match error:
        case BrokerError():
            return str(error)
        case EpisodeFailed(failure=failure):
            return f"{step} failed ({failure.kind}): {failure.reason}"
        case SourceFull():
            return "the source has no room for an episode just now. Try again when it is less busy."
    return f"{step} raised {type(error).__name__}: {error}"


def _splits(catalog: Catalog) -> str:
    if catalog.whole_rows and not catalog.tasks:
        return "none: each row is its own task"
    return ", ".join(f"{name} ({len(tasks)})" for name, tasks in TaskIndex(catalog).splits.items())


def _described(play: Playthrough) -> list[tuple[str, str]]:
    rows = []
    if play.tools is not None:
        rows.append(("tools", ", ".join(tool.name for tool in play.tools) or "none"))
    if play.first_observation is not None:
        rows.append(("reset", _shortened(play.first_observation)))
    for (name, arguments), output in play.calls:
        text = _shortened(output.text)
        if output.is_error:
            text = f"error: {text}"
        rows.append(("call", f"{name} {arguments.decode()} -> {text}"))
    if play.verdict is not None and play.verdict.failure is None:
        text = f"reward {play.verdict.reward:g}"
        for label, numbers in (("components", play.verdict.components), ("scores", play.verdict.scores)):
            if numbers:
                text += f"; {label} {', '.join(f'{name}={number:g}' for name, number in sorted(numbers.items()))}"
        rows.append(("verdict", text))
    return rows


def _shortened(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:77]}..."


def _means(timings: dict[str, list[float]]) -> str:
    return ", ".join(f"{step} {1000 * sum(each) / len(each):,.1f} ms" for step, each in timings.items())


def _differences(first: Playthrough, second: Playthrough) -> list[str]:
    differences = [
        f"the output of {call[0]}"
        for (call, mine), (_, theirs) in zip(first.calls, second.calls, strict=False)
        if mine != theirs
    ]
    if first.first_observation != second.first_observation:
        differences.insert(0, "the reset's observation")
    if first.tools != second.tools:
        differences.append("the tools")
    if first.verdict and second.verdict and first.verdict.reward != second.verdict.reward:
        differences.append("the reward")
    if first.verdict and second.verdict and first.verdict.scores != second.verdict.scores:
        differences.append("the scores")
    return differences


def _determinism(first: Playthrough, second: Playthrough) -> str:
    differences = [each for each in _differences(first, second) if each != "the scores"]  # replay compares no scores
    if differences:
        return (
            f"not deterministic: two plays of the same calls differed in {', '.join(differences)}. Leave --replay off."
        )
    answered = sum(not output.is_error for _, output in first.calls)
    reset = "" if first.first_observation is None else "the reset's observation, on "
    return (
        f"looks deterministic: two plays agreed on {reset}the reward and on {len(first.calls)} call(s), {answered} "
        "without error. That is one task with made-up arguments, so it is a hint and no proof."
    )
