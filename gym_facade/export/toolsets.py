"""Which tools each task offers. Only an episode knows, so tasks are played to their last turn, unscored.

`sample` says which tasks are played first. Where those of a group disagree, or one fails, the rest of the group is
played too. A task that fails twice would have its row masked, so it is left out. When most fail, or one that stands for
a named toolset, the cause is not one task's, and the export ends.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence

from broker.client import Client
from broker.episodes import END_TURN, MAX_TOOLS, BrokerError, EpisodeFailed, Failure, Kind, Task, Tool, why_uncallable
from gym_facade.export.sample import MAX_TURNS, Group, groups_of

MAX_FAILURES = 1000
"""Past this many, an export in which most tasks fail ends without playing the rest."""

_AT_ONCE = 256
_WORTH_A_NOTICE = 1000
_NOT_THE_TASKS_FAULT = (Kind.BROKER_UNREACHABLE, Kind.BROKER_ERROR, Kind.QUEUE_TIMEOUT, Kind.SHUTDOWN, Kind.BAD_ROW)

Look = Callable[[Task], Awaitable[list[Tool]]]
"""Plays a task, and returns its tools."""


class Toolsets:
    def __init__(self) -> None:
        self.failures: dict[Task, Failure] = {}
        self.assumed = 0
        """How many tasks were given the tools of a sample."""
        self._tools: dict[tuple[str, int], Sequence[Tool]] = {}
        self._distinct: dict[str, Sequence[Tool]] = {}
        """By their text, so that many tasks share one list."""

    def __contains__(self, task: Task) -> bool:
        return _key(task) in self._tools

    def of(self, task: Task) -> Sequence[Tool]:
        """Every tool of every turn."""
        return self._tools[_key(task)]

    def add(self, task: Task, tools: Sequence[Tool]) -> None:
        self._tools[_key(task)] = self._distinct.setdefault(repr(tools), tools)

    def agree(self, tasks: Sequence[Task]) -> bool:
        """Whether all were played, and offered the same tools."""
        return all(task in self and self.of(task) is self.of(tasks[0]) for task in tasks)

    def extend_to_others(self, group: Group) -> None:
        self._tools.update(dict.fromkeys(map(_key, group.others), self.of(group.played[0])))
        if not group.is_named:
            self.assumed += len(group.others)

    @property
    def most_failed(self) -> bool:
        return len(self.failures) > len(self._tools)

    def first_failure(self) -> str:
        task = min(self.failures, key=_key)
        return _described(task, self.failures[task])


async def learn_toolsets(client: Client, bundle: str, tasks: Sequence[Task], *, play_all: bool = False) -> Toolsets:
    hint = "Tasks that name the same Task.toolset need only one play."
    learner = _Learner(functools.partial(_tools_of, client, bundle), f"to learn their tools. {hint}")
    found = learner.found
    groups = [Group(tasks)] if play_all else groups_of(tasks)
    await learner.play([task for group in groups for task in group.played])

    in_doubt: list[Task] = []
    for group in groups:
        if group.is_named and group.played[0] in found.failures:
            raise _refusal(group.played[0], found.failures[group.played[0]])
        if group.others and found.agree(group.played):
            found.extend_to_others(group)
        else:
            in_doubt += group.others
    await learner.play(in_doubt)
    return found


async def play_each(tasks: Sequence[Task], look: Look) -> Toolsets:
    learner = _Learner(look, "for their first observations.")
    await learner.play(tasks)
    return learner.found


class _Learner:
    def __init__(self, look: Look, purpose: str) -> None:
        self.found = Toolsets()
        self._look = look
        self._purpose = purpose

    async def play(self, tasks: Sequence[Task]) -> None:
        if len(tasks) > _WORTH_A_NOTICE:
            print(f"Playing {len(tasks)} tasks {self._purpose}", flush=True)
        await self._play_all(tasks, _AT_ONCE)

        failures = self.found.failures
        failed = {task: failures.pop(task) for task in tasks if task in failures}
        await self._play_all([task for task in failed if failed[task].kind != Kind.LOST], _AT_ONCE)
        # A task that ends its worker takes its neighbours along. One at a time, only that task fails again.
        await self._play_all([task for task in failed if failed[task].kind == Kind.LOST], 1)
        self._stop_if_most_failed()

    async def _play_all(self, tasks: Iterable[Task], at_once: int) -> None:
        waiting = iter(tasks)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(at_once):
                    group.create_task(self._play_in_turn(waiting))
        except* BrokerError as errors:
            raise errors.exceptions[0] from None

    async def _play_in_turn(self, waiting: Iterator[Task]) -> None:
        for task in waiting:
            try:
                tools = await self._look(task)
                _check_usable(tools)
                self.found.add(task, tools)
            except EpisodeFailed as failed:
                if failed.failure.kind in _NOT_THE_TASKS_FAULT:
                    raise _refusal(task, failed.failure) from None
                self.found.failures[task] = failed.failure
                if len(self.found.failures) > MAX_FAILURES:
                    self._stop_if_most_failed()

    def _stop_if_most_failed(self) -> None:
        if self.found.most_failed:
            task = min(self.found.failures, key=_key)
            raise _refusal(task, self.found.failures[task])


async def _tools_of(client: Client, bundle: str, task: Task) -> list[Tool]:
    found: dict[str, Tool] = {}
    async with client.play(bundle, task.split, task.index, task_id=task.task_id) as episode:
        for turns_left in reversed(range(task.turns or MAX_TURNS)):
            offered = {tool.name: tool for tool in await episode.tools()}
            found |= {name: tool for name, tool in offered.items() if name not in found}
            if not turns_left or END_TURN not in offered:
                break
            output = await episode.call(END_TURN, {"response": ""})
            if output.done:
                found |= {tool.name: tool for tool in await episode.tools() if tool.name not in found}
                break
    return list(found.values())


def _key(task: Task) -> tuple[str, int]:
    return task.split, task.index


def _check_usable(tools: Sequence[Tool]) -> None:
    if len(tools) > MAX_TOOLS:
        raise EpisodeFailed(Kind.TOO_LARGE, f"it has {len(tools)} tools, and a row may show {MAX_TOOLS}.")
    for tool in tools:
        if problem := why_uncallable(tool.name, by_gym=True):
            raise EpisodeFailed(Kind.ENVIRONMENT_ERROR, problem)


def _described(task: Task, failure: Failure) -> str:
    name = f'"{task.task_id}"' if task.task_id else f"{task.split}[{task.index}]"
    return f"task {name}: {failure.reason.rstrip('.')}."


def _refusal(task: Task, failure: Failure) -> BrokerError:
    cause = _described(task, failure)
    return BrokerError(f"cannot find the tools of {cause} Try the source with `episode-broker check`.")
