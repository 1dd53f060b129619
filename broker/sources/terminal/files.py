"""A folder of the host's, as files for a sandbox."""

import codecs
import os
from collections.abc import Iterable
from pathlib import Path

from broker.sandbox.container.sandbox import File


def files_of(folders: Iterable[Path], target: str) -> list[File]:
    """A later folder's file takes the place of an earlier one's. Any user may read them, and run the scripts."""
    found = {}
    for folder in folders:
        for parent, inner, names in os.walk(folder, followlinks=True):
            inner[:] = set(inner) - {"__pycache__"}
            for path in (Path(parent, name) for name in names):
                place = os.path.join(target, path.relative_to(folder))
                found[place] = _file(path, place)
    return list(found.values())


def _file(path: Path, place: str) -> File:
    if path.suffix == ".sh":
        return File(place, _as_saved_on_linux(path.read_bytes()), 0o755)
    return File(place, path, 0o755 if os.access(path, os.X_OK) else 0o644)


def _as_saved_on_linux(script: bytes) -> bytes:
    script = script.removeprefix(codecs.BOM_UTF8)
    return script.replace(b"\r\n", b"\n") if script.partition(b"\n")[0].endswith(b"\r") else script
