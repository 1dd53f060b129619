"""What is to be played: the tasks of a split, the rows of a file, or the seeds of an OpenEnv server."""

from dataclasses import dataclass

from broker.episodes import BrokerError, Catalog, EpisodeFailed, Task, TaskIndex
from broker.rows.first_observation import RESET, reset_of
from broker.rows.messages import objects_in
from broker.rows.row import PARAMS, Fields, Row
from broker.rows.writing import VERDICT_FIELDS, reference_to

DEFAULT_SEEDS = 16
ROLLOUT_INDEX = "_ng_rollout_index"
TASK_INDEX = "_ng_task_index"
_OF_A_RESULT = VERDICT_FIELDS | {"response", "scores", TASK_INDEX, ROLLOUT_INDEX}


@dataclass(frozen=True, slots=True)
class Problem:
    name: str
    task: Task
    fields: Fields
    """Its row. Unless that is a file's, the prompt and the tools are added once its episode has started."""
    is_observed: bool = False
    """Its prompt is the environment's first observation."""


def from_catalog(catalog: Catalog, split: str, most: int | None) -> list[Problem]:
    if not catalog.tasks:
        if catalog.any_tool:
            raise BrokerError("a Gym server lists no tasks. Give its rows with --rows FILE.")
        return [_seeded(Task("", index), f"seed-{index + 1}") for index in range(most or DEFAULT_SEEDS)]
    try:
        tasks = TaskIndex(catalog).split(split or catalog.tasks[0].split)[:most]
    except EpisodeFailed as failed:
        raise BrokerError(failed.failure.reason) from None
    if catalog.whole_rows:
        return [_seeded(task, f"{task.split}-{task.index}") for task in tasks]
    return [Problem(task.task_id or task.place, task, reference_to(task)) for task in tasks]


def from_row(where: str, fields: Fields) -> Problem:
    row = Row.of_file(fields)
    params = row.fields.get(PARAMS)
    if not (isinstance(params, dict) and row.messages):
        raise BrokerError(f"{where} has no prompt in {PARAMS}. Write rows with `gym-facade export`.")
    for item in objects_in(params.get("input")):
        if "role" not in item or any("text" not in part for part in objects_in(item.get("content"))):
            raise BrokerError(f"{where} has more than text in its prompt. Play it with Gym.")
    own = {name: value for name, value in row.fields.items() if name not in _OF_A_RESULT}
    return Problem(row.task.task_id or where, row.task, own)


def _seeded(place: Task, name: str) -> Problem:
    return Problem(name, Task("", 0), {"task_id": name, RESET: reset_of(place, {})}, is_observed=True)
