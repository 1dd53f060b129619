"""A copy of a source's files, which later edits do not reach.

It holds what the digest covers: a bundle's folder, under its own name, or a `python:` source's module. What the digest
leaves out is linked to and not copied: `.git`, `.venv`, linked folders outside it, and its neighbours.
"""

import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

from broker.console.disks import MIN_FREE_BYTES, has_room
from broker.episodes import MIB
from broker.sources.spec import INCIDENTAL, SourceKind, SourceSpec, files_in

MAX_BYTES = 1024 * MIB

log = logging.getLogger(__name__)


def take(spec: SourceSpec, place: Path) -> SourceSpec:
    """Returns the spec that reads the copy in the folder `place`, or the same spec if there can be no copy."""
    original = spec.module_file() if spec.kind is SourceKind.PYTHON else spec.folder
    if original is None or not (original.is_dir() or original.suffix == ".py"):
        return spec
    shutil.rmtree(place, ignore_errors=True)
    try:
        _copy(original, place)
    except OSError as error:
        shutil.rmtree(place, ignore_errors=True)
        log.warning("%s is served in place, so do not edit it: %s.", original, error.strerror or error)
        return spec
    return replace(spec, snapshot=str(place / original.name))


def _copy(original: Path, place: Path) -> None:
    size = sum(path.stat().st_size for path in (files_in(original) if original.is_dir() else [original]))
    if size > MAX_BYTES:
        raise OSError(f"it is over {MAX_BYTES // MIB} MiB, and too large to copy")
    if place.resolve().is_relative_to(original):
        raise OSError("the state folder is inside it")
    place.mkdir(mode=0o700, parents=True)
    if not has_room(place) or shutil.disk_usage(place).free < size + MIN_FREE_BYTES:
        raise OSError(f"the disk of {place.parent} has no room for a copy")
    if original.is_dir():
        _copy_folder(original, place / original.name, original)
        _link_neighbours(original, place)
    else:
        shutil.copy(original, place)


def _copy_folder(folder: Path, copy: Path, top: Path) -> None:
    copy.mkdir()
    for path in folder.iterdir():
        if path.name == "__pycache__":
            continue
        if path.name in INCIDENTAL:
            (copy / path.name).symlink_to(path)
        elif path.is_symlink() and not path.is_file():
            target = Path(os.path.realpath(path))
            (copy / path.name).symlink_to(os.path.relpath(target, folder) if target.is_relative_to(top) else target)
        elif path.is_dir():
            _copy_folder(path, copy / path.name, top)
        elif path.is_file():
            shutil.copy2(path, copy / path.name)


def _link_neighbours(folder: Path, place: Path) -> None:
    """So that a path such as `../data` leads where it did."""
    if os.access(folder.parent, os.R_OK):
        for neighbour in folder.parent.iterdir():
            if neighbour != folder:
                (place / neighbour.name).symlink_to(neighbour)
