"""The tasks in a folder, by split. It is one task, or holds them at any depth."""

import os
from collections.abc import Iterator
from pathlib import Path

from broker.console.logs import opening_log
from broker.console.text import counted
from broker.episodes import EVERY_SPLIT, BrokerError
from broker.sources.harbor.config import CONFIG
from broker.sources.harbor.task import INSTRUCTION, HarborTask, Lacking, read_task


def read_splits(root: Path) -> dict[str, list[HarborTask]]:
    """Each subfolder that holds tasks is a split. A task that several link to is in `all` once."""
    found = {folder: os.path.realpath(folder) for folder in _task_folders(root, frozenset())}
    if not found:
        raise BrokerError(f"{root} holds no task. Give a folder with a {CONFIG}, or a folder of those.")
    tasks = _playable({real: folder for folder, real in reversed(found.items())})
    splits = {EVERY_SPLIT: [tasks[real] for real in dict.fromkeys(found.values()) if real in tasks]}
    for folder, real in found.items():
        split, *rest = folder.relative_to(root).parts or [EVERY_SPLIT]
        if rest and split != EVERY_SPLIT and real in tasks:
            splits.setdefault(split, []).append(tasks[real])
    return splits


def _task_folders(folder: Path, above: frozenset[str]) -> Iterator[Path]:
    """`above` ends a ring of links."""
    entries = {entry.name: entry for entry in os.scandir(folder)}
    if CONFIG in entries or INSTRUCTION in entries:
        yield folder
    elif (real := os.path.realpath(folder)) not in above:
        for name in sorted(entries):
            if entries[name].is_dir() and not name.startswith("."):
                yield from _task_folders(folder / name, above | {real})


def _playable(folders: dict[str, Path]) -> dict[str, HarborTask]:
    tasks = {}
    left_out: dict[str, list[str]] = {}
    for real, folder in folders.items():
        try:
            tasks[real] = read_task(folder)
        except Lacking as lack:
            left_out.setdefault(str(lack), []).append(folder.name)
    notes = [
        f"{counted(len(names), 'task')} in need of {lack}: {', '.join(sorted(names))}"
        for lack, names in left_out.items()
    ]
    if not tasks:
        raise BrokerError(f"no task can be played here. Left out {'; '.join(notes)[:1000]}.")
    for note in notes:
        opening_log.warning("left out %s", note)
    return tasks
