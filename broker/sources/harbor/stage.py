"""A task's container, as each step finds it: set up, and perhaps solved by the task's own solution."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator

from broker.episodes import EpisodeFailed, Kind
from broker.sandbox.container.inside import HOSTS_ERRORS
from broker.sandbox.container.sandbox import Result
from broker.sandbox.output import as_text
from broker.sources.harbor.config import Healthcheck
from broker.sources.harbor.task import HarborTask, Step, resolved
from broker.sources.terminal.files import files_of
from broker.sources.terminal.terminal import Machine, Terminal, Work

SET_UP_TIMEOUT = 600.0
"""For a step's files, its setup.sh and its healthcheck together."""
_SOLUTION_TIMEOUT = 3600.0
"""Unless the task limits its agent."""


class SetUpFailed(EpisodeFailed):
    def __init__(self, reason: str) -> None:
        super().__init__(Kind.DEPLOY_FAILED, reason)


@contextlib.asynccontextmanager
async def staged(task: HarborTask, machine: Machine) -> AsyncIterator[Terminal]:
    """Ready for its first step."""
    async with Terminal(machine) as terminal:
        if task.config.environment.docker_image and not (task.context / "Dockerfile").exists():
            await terminal.sandbox.put(await asyncio.to_thread(files_of, [task.context], "."))
        await _until_healthy(terminal, task.config.environment.healthcheck, None)
        await set_up(terminal, task, task.steps[0])
        yield terminal


async def skip_to(terminal: Terminal, task: HarborTask, number: int) -> None:
    """From the first step, with the solutions in place of a model. Raises `SetUpFailed`."""
    for step, following in itertools.pairwise(task.steps[: number + 1]):
        await solve(terminal, task, step)
        await set_up(terminal, task, following)


@contextlib.asynccontextmanager
async def untouched(task: HarborTask, machine: Machine, number: int) -> AsyncIterator[Work]:
    """As near as a new container comes to the start of this step."""
    async with staged(task, machine) as terminal:
        with contextlib.suppress(SetUpFailed):  # it may need work for which there is no solution
            await skip_to(terminal, task, number)
        async with terminal.work(is_final=True) as work:
            yield work


async def set_up(terminal: Terminal, task: HarborTask, step: Step) -> None:
    """Raises `SetUpFailed`."""
    if not task.config.steps:
        return
    workdir = step.folder / "workdir"
    try:
        async with asyncio.timeout(SET_UP_TIMEOUT):
            if workdir.exists():
                await terminal.sandbox.put(await asyncio.to_thread(files_of, [workdir], "."))
            if (workdir / "setup.sh").exists():
                _require(await terminal.run('bash "$PWD/setup.sh"', SET_UP_TIMEOUT, step.user), "its setup.sh")
            await _until_healthy(terminal, step.healthcheck, step.user)
    except OSError as error:
        if error.errno in HOSTS_ERRORS:
            raise
        cause = f"it took over {SET_UP_TIMEOUT:g} s" if isinstance(error, TimeoutError) else error
        raise SetUpFailed(f'step "{step.folder.name}" could not be set up: {cause}') from None


async def solve(terminal: Terminal, task: HarborTask, step: Step) -> None:
    """If the step has a solution. Only its tests say whether that worked."""
    if step.solution:
        await terminal.sandbox.put(await asyncio.to_thread(files_of, [step.solution], "/solution"))
        variables = {"DEBIAN_FRONTEND": "noninteractive"} | resolved(task.config.solution.env)
        await terminal.run("/solution/solve.sh", step.timeout or _SOLUTION_TIMEOUT, step.user, variables)


async def _until_healthy(terminal: Terminal, check: Healthcheck | None, user: str | None) -> None:
    """As in Docker, failures count only after the start period."""
    if check is None:
        return
    counts_from = time.monotonic() + check.start_period_sec
    failures = itertools.count(1)
    while True:
        is_starting = time.monotonic() < counts_from
        result = await terminal.run(check.command, check.timeout_sec, user)
        if not result.status or (not is_starting and next(failures) >= check.retries):
            return _require(result, "its healthcheck")
        await asyncio.sleep(check.start_interval_sec if is_starting else check.interval_sec)


def _require(result: Result, what: str) -> None:
    if result.status:
        raise SetUpFailed(f"{what} ended with status {result.status}: {as_text(result.output).strip()[-500:]}")
