"""Imports a server's libraries in the template, and none of the image's own modules, which run in each episode.

A library is a module of the interpreter's, or one that was installed from an index.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import py_compile
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from .command import Command
from .episode import imported_modules
from .generators import Generators
from .hazards import Hazards
from .plan import OURS, Plan
from .rehearsal import rehearse

_LAUNCHERS = {"uvicorn", "hypercorn", "gunicorn", "flask", "fastapi", "fastmcp", "mcp"}
"""Packages that `python -m` names to have another's server run. Any other that it names is the server itself."""


class Libraries:
    def __init__(self, plan: Plan, command: Command) -> None:
        self._plan = plan
        self._command = command
        self._generators = Generators()
        self._own = self._own_among(plan.modules)

    def compile_own_modules(self) -> None:
        """Once, here, since what an episode compiles is lost with it."""
        for name in self._own:
            file = self._plan.modules[name]
            if file.endswith(".py"):
                with contextlib.suppress(OSError):  # its folder is read-only, or the server wrote it
                    py_compile.compile(file, quiet=2)

    def load(self) -> str:
        """Returns why this process cannot be forked safely now, if it cannot."""
        self._command.prepare()
        wanted = {name: file for name, file in self._plan.modules.items() if name not in self._own}
        hazards = Hazards()
        with self._generators.noting():
            for name in wanted:
                with contextlib.suppress(Exception):  # it is then missing, which the comparison finds
                    importlib.import_module(name)
            rehearse()
        return self._difference_from_trial(wanted) or self._generators.hazard() or hazards.find()

    def reseed(self) -> None:
        self._generators.reseed()

    def _own_among(self, modules: Mapping[str, str]) -> set[str]:
        folders = {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}
        libraries = tuple(f"{folder}/" for folder in (*folders, OURS))
        installed = {file for folder in folders for file in _installed_by_path(Path(folder))}
        own = {name for name, file in modules.items() if file in installed or not file.startswith(libraries)}
        package = self._command.target.partition(".")[0]
        if self._command.kind == "-m" and package not in _LAUNCHERS:
            own.add(package)
        return {name for name in modules if name in own or name.partition(".")[0] in own}

    def _difference_from_trial(self, wanted: dict[str, str]) -> str:
        """In the trial, the server's own code ran first, and may have changed what its libraries find."""
        imported = imported_modules()
        own = self._own_among(imported) | self._own.intersection(imported)
        if own:
            return f"its own module {min(own)} is imported along with its libraries"
        missing = wanted.items() - imported.items()
        if missing:
            return f"{min(missing)[0]} is not imported alike without the server's own code"
        variables = self._plan.final_variables.items() ^ os.environ.items()
        if variables:
            return f"it sets the variable {min(variables)[0]}, which a library may read as it is imported"
        return ""


def _installed_by_path(folder: Path) -> set[str]:
    """The files of each package that came from a folder, a file or a URL."""
    records = [origin.with_name("RECORD") for origin in folder.glob("*.dist-info/direct_url.json")]
    lines = [line for record in records if record.exists() for line in record.read_text().splitlines()]
    return {str(folder / line.rsplit(",", 2)[0]) for line in lines}
