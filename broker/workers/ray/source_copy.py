"""A bundle's files on their way to Ray's nodes, as the working directory of a runtime environment.

We make the archive ourselves: Ray's own packaging leaves out ignored files, and the copy's digest would then differ.
It is a zip, since the oldest Ray that we run on takes no other kind.
"""

import os
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from broker.episodes import MIB
from broker.sources.python.own_modules import is_installed
from broker.sources.spec import INCIDENTAL, SourceKind, SourceSpec, files_in

MAX_BYTES = 256 * MIB
_TOP = "copy.d"
"""The working directory is on a worker's import path, so this is a name that no import can match."""


@dataclass(frozen=True)
class SourceCopy:
    """With no `name`, nothing travels: the source is a URL, is installed, or is read from a shared path."""

    name: str = ""
    import_root: str = ""
    """For a Python source, the folder that the broker imports it from."""

    @classmethod
    def pack(cls, spec: SourceSpec, archive: Path) -> Self:
        """Writes `archive` if anything is to travel."""
        is_python = spec.kind is SourceKind.PYTHON
        top = _top_of_package(spec) if is_python else spec.folder
        if top is None:
            return cls()
        import_root = str(top.parent) if is_python else ""
        paths = files_in(top) if top.is_dir() else [top]
        if not paths or _links_to_a_folder(top) or sum(path.stat().st_size for path in paths) > MAX_BYTES:
            return cls(import_root=import_root)
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as packed:
            for path in paths:
                packed.write(path, Path(_TOP, path.relative_to(top.parent)))
        return cls(top.name, import_root)

    def open(self) -> str:
        """In a worker: makes the copy the one that is found. Returns the `Assignment.source` that names it."""
        copies = Path.cwd() / _TOP
        if not self.import_root:
            return str(copies / self.name) if self.name else ""
        if self.name:
            sys.path.insert(0, str(copies))
        sys.path.append(self.import_root)  # for its neighbours, if the node shares that folder
        return ""


def _links_to_a_folder(top: Path) -> bool:
    """What is behind such a link is not in the digest, so it can be neither copied nor left out."""
    links = (path for path in top.rglob("*") if path.is_symlink() and path.is_dir())
    return any(INCIDENTAL.isdisjoint(link.relative_to(top).parts) for link in links)


def _top_of_package(spec: SourceSpec) -> Path | None:
    """A Python source's outermost package, or its module if it is in none. None if it is installed."""
    file = Path(os.path.abspath(spec.module_file()))
    if is_installed(file):
        return None
    module, _ = spec.python_names()
    depth = module.count(".")
    if file.stem == "__init__":
        depth += 1
    return [file, *file.parents][depth]
