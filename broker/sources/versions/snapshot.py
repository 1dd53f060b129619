"""A copy of a source's files, which later edits do not reach.

It holds what a version covers: a bundle's folder, under its own name, or a `python:` source's own modules. What a
folder's version leaves out is linked to and not copied: `.git`, `.venv`, linked folders outside it, and its neighbours.
"""

import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

from broker.console.disks import MIN_FREE_BYTES, has_room
from broker.episodes import MIB
from broker.sources.spec import INCIDENTAL, SourceKind, SourceSpec

MAX_BYTES = 1024 * MIB
_MODULES = "modules"

log = logging.getLogger(__name__)


def take(spec: SourceSpec, place: Path) -> SourceSpec:
    """Returns the spec that reads the copy in the folder `place`, or the same spec if there can be no copy."""
    original = spec.module_file() if spec.kind is SourceKind.PYTHON else spec.folder
    if original is None or not (original.is_dir() or original.suffix == ".py"):
        return spec
    shutil.rmtree(place, ignore_errors=True)
    try:
        copy = _copy(spec, place)
    except OSError as error:
        shutil.rmtree(place, ignore_errors=True)
        message = "%s is served in place, so an edit masks its episodes until a reload: %s."
        log.warning(message, original, error.strerror or error)
        return spec
    return replace(spec, snapshot=str(copy))


def _copy(spec: SourceSpec, place: Path) -> Path:
    files = spec.files()
    folder = spec.folder
    size = sum(path.stat().st_size for path in files.values())
    if size > MAX_BYTES:
        raise OSError(f"it is over {MAX_BYTES // MIB} MiB, and too large to copy")
    if folder and place.resolve().is_relative_to(folder):
        raise OSError("the state folder is inside it")
    place.mkdir(mode=0o700, parents=True)
    if not has_room(place) or shutil.disk_usage(place).free < size + MIN_FREE_BYTES:
        raise OSError(f"the disk of {place.parent} has no room for a copy")
    if folder:
        _copy_folder(str(folder), str(place / folder.name), folder)
        _link_neighbours(folder, place)
        return place / folder.name
    for path, file in files.items():
        (place / _MODULES / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, place / _MODULES / path)
    return place / _MODULES


def _copy_folder(folder: str, copy: str, top: Path) -> None:
    os.mkdir(copy)
    for entry in list(os.scandir(folder)):
        place = os.path.join(copy, entry.name)
        if entry.name == "__pycache__":
            continue
        if entry.name in INCIDENTAL:
            os.symlink(entry, place)
        elif entry.is_symlink() and not os.path.isfile(entry):
            target = Path(os.path.realpath(entry))
            os.symlink(os.path.relpath(target, folder) if target.is_relative_to(top) else target, place)
        elif entry.is_dir():
            _copy_folder(entry.path, place, top)
        elif entry.is_file():
            shutil.copy2(entry, place)


def _link_neighbours(folder: Path, place: Path) -> None:
    """So that a path such as `../data` leads where it did."""
    if os.access(folder.parent, os.R_OK):
        for neighbour in folder.parent.iterdir():
            if neighbour != folder:
                (place / neighbour.name).symlink_to(neighbour)
