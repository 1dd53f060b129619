"""A rows file: JSON lines, in either of Gym's shapes."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from broker.console.options import read_text
from broker.episodes import MIB, BrokerError, Task

MAX_ROWS_BYTES = 512 * MIB


def read_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row, with where it stands."""
    lines = re.split(r"\r\n|\r|\n", read_text(path, "the rows file", MAX_ROWS_BYTES))
    if not any(map(str.strip, lines)):
        raise BrokerError(f"{path} has no rows. Write some with `gym-facade export`.")
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                row = orjson.loads(line)
            except orjson.JSONDecodeError as error:
                raise BrokerError(f"{path}:{number} is not JSON: {error.msg}. Write one object on each line.") from None
            if not isinstance(row, dict):
                raise BrokerError(f"{path}:{number} is not a JSON object. Write one object on each line.")
            yield f"{path}:{number}", row


def task_of(row: dict[str, Any]) -> Task:
    typed = row.get("task_input")
    data = typed.get("task_data") if isinstance(typed, dict) else row
    return Task.named_by(data if isinstance(data, dict) else {})


def read_tasks(path: Path) -> Iterator[Task]:
    for where, row in read_rows(path):
        task = task_of(row)
        if not task.split:
            raise BrokerError(
                f'{where} needs a "split" and a whole-number "index". Write rows with `gym-facade export`.'
            )
        yield task
