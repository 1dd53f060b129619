"""An export's rows, in the shape of either of Gym's flows."""

import functools
import json
from collections.abc import Iterable, Iterator, Sequence

from broker.episodes import MAX_BODY_BYTES, MIB, BrokerError, Task, Tool
from broker.rows.row import PARAMS, Fields
from broker.rows.writing import params_of, reference_to
from gym_facade.export.folder import Content
from gym_facade.export.mix import interleaved
from gym_facade.export.names import Names
from gym_facade.export.splits import Splits
from gym_facade.export.toolsets import Toolsets


class Rows:
    """One bundle's, in one flow."""

    def __init__(self, names: Names, splits: Splits, toolsets: Toolsets, *, seeded: bool = False) -> None:
        """A seeded task has its row's fields with it. Any other row names a task of the broker's catalog."""
        self.splits = splits
        self._names = names
        self._toolsets = toolsets
        self._seeded = seeded

    def files(self) -> dict[str, Content]:
        splits = self.splits.tasks
        return {self._names.rows(split): functools.partial(self._lines, tasks) for split, tasks in splits.items()}

    def line(self, task: Task) -> str:
        fields = json.loads(task.row) if self._seeded else reference_to(task)
        line = json.dumps(_row(self._names, task, self._toolsets.of(task), fields)) + "\n"
        if len(line) > MAX_BODY_BYTES:
            raise BrokerError(
                f"the row of {task.place} is over {MAX_BODY_BYTES // MIB} MiB, which no seed may be. "
                "Shorten its prompt."
            )
        return line

    def _lines(self, tasks: Iterable[Task]) -> Iterator[str]:
        return map(self.line, tasks)


def mixed_lines(bundles: Sequence[Rows], role: str, counts: Sequence[int]) -> Iterator[str]:
    tasks = [rows.splits.of(role) for rows in bundles]
    for bundle, number in interleaved(counts):
        yield bundles[bundle].line(tasks[bundle][number % len(tasks[bundle])])


def _row(names: Names, task: Task, tools: Sequence[Tool], fields: Fields) -> Fields:
    params = params_of(task, tools)
    if not names.typed:
        return {PARAMS: params, **fields, "agent_ref": {"type": "responses_api_agents", "name": names.agent}}
    return {
        "task_id": {"taskset": names.bundle, "task_id": task.task_id or f"{task.split}-{task.index}"},
        "task_input": {PARAMS: params, "task_data": fields},
    }
