"""Tasks for an OpenEnv server that lists none with prompts. Each is a seed, which is played for its first observation.

That observation goes in the prompt only if it will be the same in training. So a few seeds are played twice more, a
little later. If any differs, because the server ignores the seed or shows an id or the time, every row offers a tool
that shows the observation instead. That is never wrong, and costs a rollout one call.
"""

import asyncio
import datetime
import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from broker.client import Client
from broker.episodes import BrokerError, Catalog, Task, TaskIndex, Tool
from broker.rows.first_observation import (
    DEFAULT_INSTRUCTIONS,
    DIGEST,
    OBSERVE,
    RESET,
    digest_of,
    lists_tasks_without_prompts,
    observe_tool_among,
    prompt_showing,
    reset_of,
)
from gym_facade.export.options import ExportOptions
from gym_facade.export.splits import TRAIN, VALIDATION
from gym_facade.export.toolsets import Toolsets

TRAINING_ROWS_PER_VALIDATION_ROW = 10
_VALIDATION_SEEDS_FROM = 1_000_000_000
"""Past every training seed whatever --tasks is, and within 31 bits."""
_REPEATED_SEEDS = 16
_CLOCK_TICK = 1.0
"""Seconds before a seed is played again, so that a time in its observation has changed."""
_EMPTY = "{}"
_PURPOSE = "for their first observations."

NOT_SEEDED = "--tasks is for an OpenEnv server that lists no tasks with prompts"


def _planned(catalog: Catalog, options: ExportOptions) -> list[Task]:
    if not catalog.whole_rows:
        raise BrokerError(f"{NOT_SEEDED}, and this source lists its own. Leave --tasks out.")
    if catalog.any_tool:
        raise BrokerError(f"{NOT_SEEDED}, and this source takes rows of its own. Leave --tasks out, and use those.")
    count = options.tasks or 0
    given = json.loads(options.reset or _EMPTY)
    if lists_tasks_without_prompts(catalog):
        listed = [task for tasks in TaskIndex(catalog).splits.values() for task in tasks[:count]]
        return [_task(task, f"{task.split}-{task.index}", reset_of(task, given)) for task in listed]

    planned = []
    held_out = max(1, count // TRAINING_ROWS_PER_VALIDATION_ROW)
    for split, first, size in ((TRAIN, 0, count), (VALIDATION, _VALIDATION_SEEDS_FROM, held_out)):
        for index in range(size):
            reset = reset_of(Task("", first + index), given)
            planned.append(_task(Task(split, index), f"seed-{reset['seed']}", reset))
    return planned


def _task(place: Task, task_id: str, reset: dict[str, Any]) -> Task:
    return _with_fields(Task(place.split, place.index, task_id), {"task_id": task_id, RESET: reset})


def _with_fields(task: Task, fields: dict[str, Any]) -> Task:
    return replace(task, row=json.dumps(json.loads(task.row or _EMPTY) | fields).encode())


class Seeds:
    def __init__(self, client: Client, bundle: str, catalog: Catalog, options: ExportOptions) -> None:
        self.tasks = _planned(catalog, options)
        """Each has its row's own fields as its `row`."""
        self.toolsets = Toolsets()
        self._client = client
        self._bundle = bundle
        self._observe = options.observe
        self._instructions = options.instructions or DEFAULT_INSTRUCTIONS
        self._first: dict[Task, str] = {}

    async def play(self) -> list[str]:
        """Gives the tasks their prompts and tools, leaves out those that fail, and returns notes for the user."""
        await self.toolsets.play(self.tasks, self._look, _PURPOSE)
        self.tasks = [task for task in self.tasks if task in self.toolsets]
        doubt = "--observe was given" if self._observe else await self._why_unsteady()
        if doubt:
            self.tasks = list(map(self._observing, self.tasks))
            return [f"The rows offer an `{OBSERVE}` tool for the first observation, since {doubt}."]
        notes = list(self._repeats())  # while the tasks are still the keys of `_first`
        self.tasks = list(map(self._showing, self.tasks))
        return notes

    async def _why_unsteady(self) -> str:
        """The cause, or "" if each seed seems always to give one observation."""
        today = datetime.date.today()
        days = [str(today + datetime.timedelta(days)) for days in (-1, 0, 1)]  # the server may be in any time zone
        if all(any(day in self._first[task] for day in days) for task in self.tasks):
            return "it holds today's date"
        await asyncio.sleep(_CLOCK_TICK)
        # Each twice running, or a server that deals its questions in turn could come round to the same ones.
        sample = itertools.islice(itertools.cycle(self.tasks), _REPEATED_SEEDS)
        originals = [task for task in sample for _ in range(2)]
        copies = {replace(task, split="again", index=index): task for index, task in enumerate(originals)}
        await Toolsets().play(list(copies), self._look, _PURPOSE)
        fields: set[str] = set()
        for copy in copies.keys() & self._first.keys():
            fields.update(_differing_fields(self._first[copy], self._first[copies[copy]]))
        return f"plays of one seed differed in {', '.join(sorted(fields))}" if fields else ""

    def _observing(self, task: Task) -> Task:
        tool = observe_tool_among(self.toolsets.of(task))
        assert tool
        prompt = f"{self._instructions}\n\nCall `{tool.name}` first, to see the environment's first observation."
        return _with_fields(replace(task, prompt=prompt), {OBSERVE: True})

    def _showing(self, task: Task) -> Task:
        first = self._first[task]
        tools = self.toolsets.of(task)
        observe = observe_tool_among(tools)
        self.toolsets.add(task, [tool for tool in tools if tool is not observe])
        prompt = prompt_showing(first, self._instructions)
        return _with_fields(replace(task, prompt=prompt), {DIGEST: digest_of(first)})

    def _repeats(self) -> Iterator[str]:
        distinct = len({self._first[task] for task in self.tasks})
        if distinct == 1 < len(self.tasks):
            yield (
                "Every seed gave the same first observation, so all rows have one prompt. "
                "If the environment's reset needs more to choose a task, pass --reset."
            )
        elif distinct < len(self.tasks):
            yield f"The {len(self.tasks)} rows have only {distinct} different first observations."

    async def _look(self, task: Task) -> list[Tool]:
        async with self._client.play(self._bundle, row=_with_fields(task, {OBSERVE: True}).row) as episode:
            tools = await episode.tools()
            observe = observe_tool_among(tools)
            if observe is None:
                raise BrokerError(f"{NOT_SEEDED}, and this source shows no first observation. Leave --tasks out.")
            output = await episode.call(observe.name)
        self._first[task] = output.text
        return tools


def _differing_fields(one: str, other: str) -> list[str]:
    first = json.loads(one)
    second = json.loads(other)
    return [name for name in first | second if first.get(name) != second.get(name)]
