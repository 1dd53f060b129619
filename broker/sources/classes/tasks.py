"""A class's `tasks`, read once: each is a dict, of which only the prompt is for the model."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from broker.console.json_lines import read_objects
from broker.episodes import Task
from broker.parsing.values import as_name, is_missing, native
from broker.sources.classes.environment import Environment
from broker.sources.classes.mistakes import mistake

Fields = dict[str, Any]

_SHAPE = 'Write it as tasks = {"train": [{"prompt": "..."}]}, or with a JSONL file\'s path for the list.'


def read_tasks(owner: type[Environment], folder: Path) -> dict[str, list[Fields]]:
    """A path is from `folder`. Tasks that name no split are in "train"."""
    if not hasattr(owner, "tasks"):
        raise mistake(owner, f"{owner.__name__} has no tasks. {_SHAPE}")
    given = owner.tasks if isinstance(owner.tasks, Mapping) else {"train": owner.tasks}
    splits = {as_name(split) or str(split): list(_read(owner, folder, split, each)) for split, each in given.items()}
    if not any(splits.values()):
        raise mistake(owner, f"the tasks of {owner.__name__} are empty. {_SHAPE}")
    return splits


def listed(owner: type[Environment], split: str, index: int, fields: Fields) -> Task:
    prompt = fields["prompt"]
    definition = to_json(
        [owner.system_prompt, dict(sorted(fields.items(), key=lambda item: str(item[0])))],
        bytes_mode="hex",
        fallback=_in_any_process,
    )
    task_id = as_name(fields.get("id")) or ""
    return Task(split, index, task_id, prompt, owner.system_prompt, owner.__name__, turns=1, digest=definition.decode())


def _read(owner: type[Environment], folder: Path, split: object, given: object) -> Iterator[Fields]:
    if isinstance(given, str | os.PathLike):
        found: Iterable[tuple[str, object]] = read_objects(folder / Path(given).expanduser(), "the tasks file")
    elif isinstance(given, Iterable) and not isinstance(given, Mapping):
        found = ((f"tasks[{split!r}][{index}]", each) for index, each in enumerate(given))
    else:
        raise mistake(owner, f"tasks[{split!r}] is {given!r:.80}. {_SHAPE}")
    for where, fields in found:
        if not isinstance(fields, Mapping):
            raise mistake(owner, f'{where} is {fields!r:.80}. Make each task a dict, with a "prompt".')
        if is_missing(native(fields.get("prompt"))):
            raise mistake(owner, f'{where} has no "prompt", but only {list(fields)!r:.200}. Add one.')
        yield dict(fields)


def _in_any_process(value: Any) -> object:
    """What stands in a digest for a value that JSON lacks. Its `repr` may hold an address."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    return as_name(value) or [type(value).__qualname__, getattr(value, "__dict__", None)]
