"""Imports a `python:` source's modules from its snapshot. Each keeps its `__file__`, so it finds what lies beside it.

A child that `multiprocessing` spawns runs this file as its main module, and then imports the same code. That is on the
time which a grader gives the child, so this file imports only the standard library.
"""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType

_VARIABLE = "EPISODE_SNAPSHOT"


def import_from(snapshot: Path) -> None:
    """From now on, in this process and in those that `multiprocessing` starts from it."""
    files = {str(file.relative_to(snapshot)): file for file in snapshot.rglob("*.py")}
    packages = {os.path.dirname(path) for path in files if path.endswith("/__init__.py")}
    sys.meta_path.insert(0, _Finder(snapshot, files, packages))
    os.environ[_VARIABLE] = str(snapshot)
    sys.modules["__main__"].__file__ = __file__


def import_one_from(file: Path, path: str) -> None:
    """`path` is the one that the module's name gives it, such as "game/env.py"."""
    sys.meta_path.insert(0, _Finder(file.parent, {path: file}, set()))


class _Finder:
    def __init__(self, snapshot: Path, files: dict[str, Path], whole: set[str]) -> None:
        self._snapshot = snapshot
        self._code = {path: file.read_bytes() for path, file in files.items()}
        self._folders = {str(folder) for path in files for folder in Path(path).parents}
        self._whole = whole
        """The packages of which it has every module."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        held = next((each for each in (f"{stem}/__init__.py", f"{stem}.py") if each in self._code), None)
        if not (held or stem in self._folders or os.path.dirname(stem) in self._whole):
            return None
        here = self._find_on_host(name, path)
        origin = here.origin if here and here.origin else ""
        if held:
            is_alike = origin.endswith(f"/{os.path.basename(held)}")
            beside = os.path.join(next(iter(path or ()), self._snapshot), *held.split("/")[name.count(".") :])
            loader = _Loader(name, origin if is_alike else beside, self._code[held])
            return importlib.util.spec_from_file_location(name, loader.path, loader=loader)
        if here is None and stem in self._folders:
            here = ModuleSpec(name, None, is_package=True)
        elif origin.endswith(".py") and os.path.dirname(stem) in self._whole:
            raise ModuleNotFoundError(f'"{name}" is newer than this version. Reload the broker.', name=name)
        return here

    def _find_on_host(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        return next((spec for finder in others if (spec := finder.find_spec(name, path))), None)


class _Loader(SourceFileLoader):
    def __init__(self, module: str, file: str, code: bytes) -> None:
        super().__init__(module, file)
        self._code = code

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._code, self.path)


if __name__ == "__mp_main__" and _VARIABLE in os.environ:
    import_from(Path(os.environ[_VARIABLE]))
