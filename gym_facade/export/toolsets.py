"""Which tools each task offers. Only an episode knows, so tasks are played to their last turn, unscored.

One task is played for all that name the same toolset, or none if the catalog lists its tools. The others are grouped by
split and number of turns. A group is played whole, unless it is larger than `SAMPLE_SIZE`: then that many are, the same
ones each time, and the rest only if those disagree or one fails.

A task that fails twice would have its row masked, so it is left out. When most fail, or the one that is played for a
named toolset, the cause is not one task's, and the export ends.
"""

import asyncio
import functools
import itertools
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from broker.client import Client
from broker.episodes import (
    END_TURN,
    MAX_TOOLS,
    BrokerError,
    Catalog,
    EpisodeFailed,
    Failure,
    Kind,
    Task,
    Tool,
    why_uncallable,
)

MAX_TURNS = 32
"""How far an episode is followed when its source cannot say how many turns it has."""
SAMPLE_SIZE = 5000
MAX_FAILURES = 1000
"""Past this many, an export in which most tasks fail ends without playing the rest."""

_AT_ONCE = 256
_WORTH_A_NOTICE = 1000
_NOT_THE_TASKS_FAULT = (Kind.BROKER_UNREACHABLE, Kind.BROKER_ERROR, Kind.QUEUE_TIMEOUT, Kind.SHUTDOWN, Kind.BAD_ROW)

Look = Callable[[Task], Awaitable[list[Tool]]]
"""Plays a task, and returns its tools."""


@dataclass(frozen=True)
class _Group:
    played: Sequence[Task]
    others: Sequence[Task] = ()
    is_named: bool = False
    """The source itself says that all have the same tools."""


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

    def add_listed(self, catalog: Catalog) -> None:
        try:
            for tools in catalog.toolsets.values():
                _check_usable(tools)
        except EpisodeFailed as failed:
            raise BrokerError(failed.failure.reason) from None
        listed = (task for task in catalog.tasks if task.toolset in catalog.toolsets)
        self._tools.update({_key(task): catalog.toolsets[task.toolset] for task in listed})

    def agree(self, tasks: Sequence[Task]) -> bool:
        """Whether all were played, and offered the same tools."""
        return all(task in self and self.of(task) is self.of(tasks[0]) for task in tasks)

    def extend_to_others(self, group: _Group) -> None:
        self._tools.update(dict.fromkeys(map(_key, group.others), self.of(group.played[0])))
        if not group.is_named:
            self.assumed += len(group.others)

    def first_failure(self) -> str:
        task = min(self.failures, key=_key)
        return _described(task, self.failures[task])

    async def play(self, tasks: Sequence[Task], look: Look, purpose: str) -> None:
        """Adds each task's tools, or its failure."""
        if len(tasks) > _WORTH_A_NOTICE:
            print(f"Playing {len(tasks)} tasks {purpose}", flush=True)
        await self._play_all(tasks, look, _AT_ONCE)

        failed = {task: self.failures.pop(task) for task in tasks if task in self.failures}
        await self._play_all([task for task in failed if failed[task].kind != Kind.LOST], look, _AT_ONCE)
        # A task that ends its worker takes its neighbours along. One at a time, only that task fails again.
        await self._play_all([task for task in failed if failed[task].kind == Kind.LOST], look, 1)
        self._stop_if_most_failed()

    async def _play_all(self, tasks: Iterable[Task], look: Look, at_once: int) -> None:
        waiting = iter(tasks)
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(at_once):
                    group.create_task(self._play_in_turn(waiting, look))
        except* BrokerError as errors:
            raise errors.exceptions[0] from None

    async def _play_in_turn(self, waiting: Iterator[Task], look: Look) -> None:
        for task in waiting:
            try:
                tools = await look(task)
                _check_usable(tools)
                self.add(task, tools)
            except EpisodeFailed as failed:
                if failed.failure.kind in _NOT_THE_TASKS_FAULT:
                    raise _refusal(_described(task, failed.failure)) from None
                self.failures[task] = failed.failure
                if len(self.failures) > MAX_FAILURES:
                    self._stop_if_most_failed()

    def _stop_if_most_failed(self) -> None:
        if len(self.failures) > len(self._tools):
            raise _refusal(self.first_failure())


async def learn_toolsets(client: Client, bundle: str, catalog: Catalog, *, play_all: bool = False) -> Toolsets:
    look = functools.partial(_tools_of, client, bundle)
    purpose = "to learn their tools. Tasks that name the same Task.toolset need only one play."
    found = Toolsets()
    if not play_all:
        found.add_listed(catalog)
    unknown = [task for task in catalog.tasks if task not in found]
    groups = [_Group(unknown)] if play_all else _groups_of(unknown)
    await found.play([task for group in groups for task in group.played], look, purpose)

    in_doubt: list[Task] = []
    for group in groups:
        if group.is_named and group.played[0] in found.failures:
            raise _refusal(_described(group.played[0], found.failures[group.played[0]]))
        if group.others and found.agree(group.played):
            found.extend_to_others(group)
        else:
            in_doubt += group.others
    await found.play(in_doubt, look, purpose)
    return found


def _groups_of(tasks: Iterable[Task]) -> list[_Group]:
    named: dict[str, list[Task]] = {}
    unnamed: dict[tuple[str, int], list[Task]] = {}
    for task in tasks:
        if task.toolset:
            named.setdefault(task.toolset, []).append(task)
        else:
            unnamed.setdefault((task.split, task.turns), []).append(task)
    return [*map(_by_its_longest, named.values()), *map(_by_a_sample, unnamed.values())]


def _by_its_longest(tasks: list[Task]) -> _Group:
    longest, *others = sorted(tasks, key=lambda task: -(task.turns or MAX_TURNS))
    return _Group([longest], others, is_named=True)


def _by_a_sample(tasks: list[Task]) -> _Group:
    """One task from each equal stretch, so that no long run is missed, and at random, so that no period is."""
    if len(tasks) <= SAMPLE_SIZE:
        return _Group(tasks)
    generator = random.Random(0)
    bounds = (len(tasks) * number // SAMPLE_SIZE for number in range(SAMPLE_SIZE + 1))
    places = {generator.randrange(start, stop) for start, stop in itertools.pairwise(bounds)}
    played = [tasks[place] for place in sorted(places)]
    others = [task for place, task in enumerate(tasks) if place not in places]
    return _Group(played, others)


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
    name = f'"{task.task_id}"' if task.task_id else task.place
    return f"task {name}: {failure.reason.rstrip('.')}."


def _refusal(cause: str) -> BrokerError:
    return BrokerError(f"cannot find the tools of {cause} Try the source with `episode-broker check`.")
