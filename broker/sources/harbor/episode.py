"""One go at a task. Each step is a turn, which its tests end."""

import asyncio
import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from broker.episodes import END_TURN, Answer, EpisodeFailed, Kind, Output, Tool, Verdict
from broker.sources.forwarding.calls import END_TURN_TOOL, ENDED, parse_response
from broker.sources.harbor import stage
from broker.sources.harbor.task import HarborTask, Step
from broker.sources.protocol import BadArguments, Episode, parse_arguments
from broker.sources.reward import Reward
from broker.sources.terminal.files import files_of
from broker.sources.terminal.hidden_tests import Tests, grade, zero_like
from broker.sources.terminal.terminal import TESTS, Machine

BASH = Tool(
    "bash",
    "Run a command in a bash shell, which keeps its directory and variables. Nothing can be typed into the command.",
    {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
)
TOOLSETS = {"one step": (BASH,), "several steps": (BASH, END_TURN_TOOL)}


def toolset_of(task: HarborTask) -> str:
    return "several steps" if len(task.steps) > 1 else "one step"


class HarborEpisode(Episode):
    def __init__(self, task: HarborTask, machine: Machine, reward: Reward, command_timeout: float) -> None:
        self.tools = TOOLSETS[toolset_of(task)]
        self._task = task
        self._machine = machine
        self._reward = reward
        self._command_timeout = command_timeout
        self._verdicts: list[Verdict] = []
        """Of the steps that have ended."""
        self._step: Step | None = task.steps[0]
        self._resources = contextlib.AsyncExitStack()

    async def begin(self) -> None:
        """Close it in any case."""
        self._terminal = await self._resources.enter_async_context(stage.staged(self._task, self._machine))
        await self._terminal.require_shell(self._task.steps[0].user)

    async def call(self, tool: str, arguments: bytes) -> Output:
        if self._step is None:
            return ENDED
        if tool == END_TURN:
            parse_response(arguments)
            await self._end(self._step)
            return Output(self._step.instruction) if self._step else ENDED
        command = parse_arguments(arguments).get("command")
        if not isinstance(command, str):
            raise BadArguments('"command" must be a string.')
        timeout = min(self._command_timeout, self._step.timeout or math.inf)
        return Output(await self._terminal.shell.run(command, timeout, self._step.user))

    async def score(self, answer: Answer) -> Verdict:
        while self._step:
            await self._end(self._step)
        last = self._verdicts[-1]
        return (
            last if last.failure or self._task.config.multi_step_reward_strategy == "final" else _mean(self._verdicts)
        )

    async def score_solution(self) -> Verdict:
        while self._step:
            await stage.solve(self._terminal, self._task, self._step)
            await self._end(self._step)
        return await self.score(Answer())

    async def close(self) -> None:
        await self._resources.aclose()

    async def _end(self, step: Step) -> None:
        number = len(self._verdicts)
        is_final = number + 1 == len(self._task.steps)
        self._step = None
        files = await asyncio.to_thread(files_of, step.tests, TESTS)
        is_public = step.tests_network == "public"
        tests = Tests(files, step.tests_timeout, self._reward, step.tests_user, step.tests_variables, is_public)
        async with self._terminal.work(is_final=is_final) as work:
            verdict = await grade(work, functools.partial(stage.untouched, self._task, self._machine, number), tests)
        self._verdicts.append(verdict)
        may_go_on = all(verdict.scores.get(name, -math.inf) >= least for name, least in step.min_scores.items())
        if may_go_on and not (is_final or verdict.failure):
            await self._begin_step(number + 1)

    async def _begin_step(self, number: int) -> None:
        """One that can be set up after the solutions, and not after the model's work, scores 0 and is the last."""
        step = self._task.steps[number]
        try:
            await stage.set_up(self._terminal, self._task, step)
        except stage.SetUpFailed:
            await self._require_that_it_can_be_set_up(number)
            self._verdicts.append(replace(zero_like(self._verdicts[-1]), extra=self._verdicts[-1].extra))
        else:
            self._step = step

    async def _require_that_it_can_be_set_up(self, number: int) -> None:
        try:
            async with stage.staged(self._task, self._machine) as terminal:
                await stage.skip_to(terminal, self._task, number)
        except stage.SetUpFailed as failed:
            raise EpisodeFailed(Kind.ENVIRONMENT_ERROR, f"even without the model's work, {failed}") from None


def _mean(verdicts: Sequence[Verdict]) -> Verdict:
    """As in Harbor, over the steps that were played."""
    return Verdict(
        fmean(each.reward for each in verdicts),
        _means([each.components for each in verdicts]),
        _means([each.scores for each in verdicts]),
        extra=verdicts[-1].extra,
    )


def _means(tables: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: fmean(each.get(name, 0.0) for each in tables) for table in tables for name in table}
