"""Which tools each task offers. Only an episode knows, so tasks are played to their last turn, unscored.

One task stands for all that name the same toolset. A task that names none stands only for itself. If such a task cannot
be played, its row would be masked, so it is left out. When many fail, the cause is not theirs, and the export ends.
"""

import asyncio
from collections.abc import Iterator, Sequence

import orjson

from broker.client import Client
from broker.episodes import END_TURN, MAX_TOOLS, BrokerError, EpisodeFailed, Failure, Kind, Task, Tool, why_uncallable

MAX_TURNS = 32
"""How far an episode is followed when its source cannot say how many turns it has."""
MAX_FAILURES = 1000

_AT_ONCE = 256
_WORTH_A_NOTICE = 1000
_NOT_THE_TASKS_FAULT = (Kind.BROKER_UNREACHABLE, Kind.BROKER_ERROR, Kind.QUEUE_TIMEOUT, Kind.SHUTDOWN, Kind.BAD_ROW)

_Key = str | tuple[str, int]


class Toolsets:
    def __init__(self) -> None:
        self.failures: dict[Task, Failure] = {}
        self._tools: dict[_Key, Sequence[Tool]] = {}
        self._distinct: dict[bytes, Sequence[Tool]] = {}
        """By their JSON, so that many tasks share one list."""

    def __contains__(self, task: Task) -> bool:
        return _key(task) in self._tools

    def of(self, task: Task) -> Sequence[Tool]:
        """Every tool of every turn."""
        return self._tools[_key(task)]

    def add(self, task: Task, tools: Sequence[Tool]) -> None:
        self._tools[_key(task)] = self._distinct.setdefault(orjson.dumps(tools), tools)

    def first_failure(self) -> str:
        task = min(self.failures, key=lambda task: (task.split, task.index))
        return _described(task, self.failures[task])


async def learn_toolsets(client: Client, bundle: str, tasks: Sequence[Task]) -> Toolsets:
    chosen = _representatives(tasks)
    if len(chosen) > _WORTH_A_NOTICE:
        hint = "Tasks that name the same Task.toolset need only one play."
        print(f"Playing {len(chosen)} tasks to learn their tools. {hint}", flush=True)
    found = Toolsets()
    await _play_all(client, bundle, chosen, found, _AT_ONCE)

    # A task that ends its worker takes its neighbours along. One at a time, only that task fails again.
    lost = [task for task, failure in found.failures.items() if failure.kind == Kind.LOST]
    for task in lost:
        del found.failures[task]
    await _play_all(client, bundle, lost, found, 1)

    for task, failure in found.failures.items():
        if task.toolset:
            raise _refusal(_described(task, failure))
    if len(found.failures) * 2 > len(chosen):
        raise _refusal(found.first_failure())
    return found


def _key(task: Task) -> _Key:
    return task.toolset or (task.split, task.index)


def _representatives(tasks: Sequence[Task]) -> list[Task]:
    """Of each toolset, the task with the most turns."""
    longest: dict[_Key, Task] = {}
    for task in sorted(tasks, key=lambda task: -(task.turns or MAX_TURNS)):
        longest.setdefault(_key(task), task)
    return list(longest.values())


async def _play_all(client: Client, bundle: str, tasks: Sequence[Task], found: Toolsets, at_once: int) -> None:
    waiting = iter(tasks)
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(at_once):
                group.create_task(_play_in_turn(client, bundle, waiting, found))
    except* BrokerError as errors:
        raise errors.exceptions[0] from None


async def _play_in_turn(client: Client, bundle: str, waiting: Iterator[Task], found: Toolsets) -> None:
    for task in waiting:
        try:
            found.add(task, await _tools_of(client, bundle, task))
        except EpisodeFailed as failed:
            if failed.failure.kind in _NOT_THE_TASKS_FAULT:
                raise _refusal(_described(task, failed.failure)) from None
            found.failures[task] = failed.failure
            if len(found.failures) > MAX_FAILURES:
                raise _refusal(found.first_failure()) from None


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
    _check_usable(found)
    return list(found.values())


def _check_usable(tools: dict[str, Tool]) -> None:
    if len(tools) > MAX_TOOLS:
        raise EpisodeFailed(Kind.TOO_LARGE, f"it has {len(tools)} tools, and a row may show {MAX_TOOLS}.")
    for name in tools:
        if problem := why_uncallable(name, by_gym=True):
            raise EpisodeFailed(Kind.ENVIRONMENT_ERROR, problem)


def _described(task: Task, failure: Failure) -> str:
    name = f'"{task.task_id}"' if task.task_id else f"{task.split}[{task.index}]"
    return f"task {name}: {failure.reason.rstrip('.')}."


def _refusal(failure: str) -> BrokerError:
    return BrokerError(f"cannot find the tools of {failure} Try the source with `episode-broker check`.")
