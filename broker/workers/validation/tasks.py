"""One of a source's tasks, with each field of the type that the wire and the rows need, and with its digest."""

import contextlib
import json

from broker.episodes import MAX_ID_LENGTH, MAX_NAME_LENGTH, Task
from broker.parsing.values import MAX_DIGITS, as_name, as_whole_number, is_missing, native
from broker.sources.task_digest import digest_of_definition
from broker.workers.validation.prompts import read_prompts

_TURNS = range(2**32)
"""What the wire carries."""


def validate_task(task: Task) -> Task:
    """Raises `ValueError`, which names the field."""
    if not isinstance(task, Task):
        raise ValueError(f"it is {task!r:.100}. Give a broker.episodes.Task.")
    split = _name("split", task.split, MAX_NAME_LENGTH)
    if not split:
        raise ValueError('split is empty. Name one, such as "train".')
    index = as_whole_number(task.index)
    if index is None:
        raise ValueError(f"index is {task.index!r:.100}. Give a whole number of at most {MAX_DIGITS} digits.")
    prompt, system_prompt = read_prompts(task.prompt, task.system_prompt)
    turns = _turns(task.turns)
    row = task.row if isinstance(task.row, bytes) else b""  # only its own source reads it, in the original
    definition = _text("digest", task.digest) or _definition(prompt, system_prompt, turns, row)
    return Task(
        split=split,
        index=index,
        task_id=_name("task_id", task.task_id, MAX_ID_LENGTH),
        prompt=prompt,
        system_prompt=system_prompt,
        toolset=_name("toolset", task.toolset, MAX_ID_LENGTH),
        turns=turns,
        row=row,
        lane=task.lane,
        digest=digest_of_definition(definition),
    )


def _definition(prompt: str, system_prompt: str, turns: int, row: bytes) -> list[object]:
    """What the catalog says of a task, without its names and its place. Its tools are checked as it is played."""
    prompts = [text.replace("\r\n", "\n") for text in (prompt, system_prompt)]
    return [*prompts, turns, _data_in(row)]


def _data_in(row: bytes) -> object:
    if row:
        with contextlib.suppress(ValueError):
            return json.loads(row)
    return row.hex()


def _text(field: str, value: object) -> str:
    if type(value) is str and value.isascii():  # the usual case, in a catalog that may be large
        return value
    text = as_name(value)
    if text is None:
        raise ValueError(f"{field} is {value!r:.100}. Give a string or a number.")
    return text


def _name(field: str, value: object, limit: int) -> str:
    name = _text(field, value)
    if len(name) > limit:
        raise ValueError(f"{field} has {len(name)} characters. Keep it within {limit}.")
    return name


def _turns(value: object) -> int:
    turns = 0 if is_missing(native(value)) else as_whole_number(value)
    if turns is None or turns not in _TURNS:
        raise ValueError(f"turns is {value!r:.100}. Give how many there are, or 0 if that is not known.")
    return turns
