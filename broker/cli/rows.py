"""A rows file: JSON lines, in either of Gym's shapes, read as the facade reads a seed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from broker.console.json_lines import read_objects
from broker.episodes import BrokerError, Task
from broker.rows.row import Row


def read_rows(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Each row, with where it stands."""
    rows = list(read_objects(path, "the rows file"))
    if not rows:
        raise BrokerError(f"{path} has no rows. Write some with `gym-facade export`.")
    return rows


def read_tasks(path: Path) -> Iterator[Task]:
    for where, row in read_rows(path):
        task = Row.of_file(row).task
        if not task.split:
            raise BrokerError(
                f'{where} needs a "split" and a whole-number "index". Write rows with `gym-facade export`.'
            )
        yield task
