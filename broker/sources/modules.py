"""Finds a Python module's file without running any of its packages in this process, and imports it from a snapshot."""

import importlib
import importlib.util
import os
import subprocess
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

from broker.episodes import BrokerError

IMPORT_TIMEOUT = 60.0
_ASK = """
import importlib.util, os, sys
answer = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
print(importlib.util.find_spec(sys.argv[1]).origin, end="", file=answer, flush=True)
os._exit(0)
"""


def find_module_file(module: str) -> Path:
    """It may be in the working directory."""
    if "" not in sys.path:
        sys.path.append("")
    importlib.invalidate_caches()  # it may be newer than our last look
    top, *inner = module.split(".")
    outermost = importlib.util.find_spec(top) if top else None
    file = None
    if outermost:
        file = _look_inside(outermost, inner) or _ask_another_process(module)
    if file is None:
        raise BrokerError(f'no Python module "{module}" was found. Install it, or add its folder to PYTHONPATH.')
    return file


def import_from_snapshot(module: str, file: Path, snapshot: Path) -> None:
    """From now on the module's code is the snapshot's. Its `__file__` stays, so it finds what lies beside it."""
    sys.meta_path.insert(0, _SnapshotImporter(module, os.path.abspath(file), snapshot.read_bytes()))


class _SnapshotImporter(SourceFileLoader):
    def __init__(self, module: str, file: str, code: bytes) -> None:
        super().__init__(module, file)
        self._code = code

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self.path, loader=self) if name == self.name else None

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._code, self.path)


def _look_inside(package: ModuleSpec, names: list[str]) -> Path | None:
    found = package
    for name in names:
        inner = PathFinder.find_spec(name, list(found.submodule_search_locations or ()))
        if inner is None:
            return None
        found = inner
    return Path(found.origin) if found.origin and found.has_location else None


def _ask_another_process(module: str) -> Path | None:
    """A package can change where its modules are found, which only running it shows."""
    try:
        asked = subprocess.run(
            [sys.executable, "-P", "-c", _ASK, module],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            timeout=IMPORT_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise BrokerError(f'importing the package of "{module}" took over {IMPORT_TIMEOUT:g} s.') from None
    origin = os.fsdecode(asked.stdout)
    return Path(origin) if os.path.isfile(origin) else None
