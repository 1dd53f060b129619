"""Imports a server's libraries in the template, and none of the image's own modules, which run in each episode.

A library is a module of the interpreter's, or one that was installed from an index.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import py_compile
import sysconfig
from pathlib import Path

from .command import Command
from .episode import imported_modules
from .generators import Generators
from .hazards import Hazards
from .plan import OURS, Plan

_LAUNCHERS = {"uvicorn", "hypercorn", "gunicorn", "flask", "fastapi", "fastmcp", "mcp"}
"""Packages that `python -m` names to have another's server run. Any other that it names is the server itself."""


class Libraries:
    def __init__(self, plan: Plan, command: Command) -> None:
        self._plan = plan
        self._command = command
        self._generators = Generators()

    def load(self) -> str:
        """Returns why this process cannot be forked safely now, if it cannot."""
        os.chdir(self._plan.workdir)
        self._command.prepare()
        own = self._own_among(self._plan.modules)
        for name in own:
            _compile(self._plan.modules[name])
        hazards = Hazards()
        with self._generators.noting():
            for name in self._plan.modules:
                if name not in own:
                    with contextlib.suppress(Exception):  # then the server's own import does what it did in the trial
                        importlib.import_module(name)
        return self._own_module_ran() or self._variable_differs() or self._generators.hazard() or hazards.find()

    def reseed(self) -> None:
        self._generators.reseed()

    def _own_among(self, modules: dict[str, str]) -> set[str]:
        """A library's module counts too if it is inside a package of the image's own."""
        folders = {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}
        libraries = tuple(f"{folder}/" for folder in (*folders, sysconfig.get_config_var("DESTSHARED"), OURS))
        installed = {file for folder in folders for file in _installed_by_path(Path(folder))}
        own = {name for name, file in modules.items() if file in installed or not file.startswith(libraries)}
        package = self._command.target.partition(".")[0]
        if self._command.kind == "-m" and package not in _LAUNCHERS:
            own.add(package)
        return {name for name in modules if name in own or name.partition(".")[0] in own}

    def _own_module_ran(self) -> str:
        ran = self._own_among(imported_modules())
        return f"a library imports the server's own module {min(ran)}" if ran else ""

    def _variable_differs(self) -> str:
        final = self._plan.final_variables
        differing = [name for name in {*final, *os.environ} if final.get(name) != os.environ.get(name)]
        return f"the server sets {min(differing)}, which a library may read as it is imported" if differing else ""


def _installed_by_path(folder: Path) -> set[str]:
    """The files of each package that came from a folder, a file or a URL."""
    records = [origin.with_name("RECORD") for origin in folder.glob("*.dist-info/direct_url.json")]
    lines = [line for record in records if record.exists() for line in record.read_text().splitlines()]
    return {str(folder / line.rsplit(",", 2)[0]) for line in lines}


def _compile(file: str) -> None:
    if file.endswith(".py"):
        with contextlib.suppress(OSError):  # it is read-only, or the server wrote it
            py_compile.compile(file, quiet=2)
