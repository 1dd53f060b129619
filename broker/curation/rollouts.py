"""A rollouts file of `eval`, or of either of Gym's flows, line by line."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from broker.console.json_lines import read_objects
from broker.episodes import BrokerError
from broker.parsing.values import as_finite, as_name
from broker.rows.row import AGENTS_ENDING, Fields, Row

_AFTER_THE_SERVER = re.compile(rf"(_typed)?{AGENTS_ENDING}\Z")


class Played(NamedTuple):
    """A task, as far as a record of it tells. What it does not is empty."""

    server: str
    """The name of its bundle, or of an export of that."""
    split: str
    task: str
    digest: str


class Rollout(NamedTuple):
    played: Played
    version: str
    reward: float | None
    """None if it was masked."""
    fields: Fields


def read_rollouts(path: Path) -> Iterator[Rollout]:
    for where, fields in read_objects(path, "the rollouts"):
        reward = None if Row(fields).is_masked else _reward_in(fields, where)
        yield Rollout(_played_in(fields), as_name(fields.get("broker_version")) or "", reward, fields)


def _reward_in(fields: Fields, where: str) -> float:
    reward = as_finite(fields.get("reward"))
    if reward is None:
        raise BrokerError(f'{where} has no number as its "reward". Give the rollouts that `eval` or Gym wrote.')
    return reward


def _played_in(fields: Fields) -> Played:
    task = Row(fields).task
    name = task.task_id or task.place or as_name(fields.get("task_id")) or ""
    server = ""
    match fields:
        case {"_ng_task_id": {"taskset": str(taskset)}}:
            server = taskset
        case {"agent_ref": {"name": str(agent)}}:
            server = _AFTER_THE_SERVER.sub("", agent)
    return Played(server, task.split, name, task.digest)
