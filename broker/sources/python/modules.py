"""Finds a Python module's file without running any of its packages in this process."""

import contextlib
import importlib
import importlib.util
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from broker.episodes import BrokerError

IMPORT_TIMEOUT = 60.0
_SEARCHING = threading.RLock()
_ASK = """
import importlib.util, os, sys
answer = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
print(importlib.util.find_spec(sys.argv[1]).origin, end="", file=answer, flush=True)
os._exit(0)
"""


@contextlib.contextmanager
def searching(script: Path | None) -> Iterator[None]:
    """Meanwhile, modules are looked for beside this file first. Two bundles' files may have one name."""
    with _SEARCHING:
        before = list(sys.path)
        sys.path[:0] = [os.path.abspath(script.parent)] if script else []
        try:
            yield
        finally:
            if script:
                sys.path[:] = before


def check_script(script: Path) -> None:
    if not os.path.isfile(script):
        raise BrokerError(f"there is no file {script}. `episode-broker init DIR` writes one to start from.")
    if "." in script.stem or script.stem in sys.stdlib_module_names or script.stem in sys.modules:
        raise BrokerError(
            f'{script} cannot be imported, since Python would take "{script.stem}" for another module. Rename it.'
        )


def find_module_file(module: str) -> Path:
    """It may be in the working directory."""
    if "" not in sys.path:
        sys.path.append("")
    importlib.invalidate_caches()  # it may be newer than our last look
    found = find_without_running(module)
    file = Path(found.origin) if found and found.origin and found.has_location else None
    if file is None and find_without_running(module.partition(".")[0]):
        file = _ask_another_process(module)
    if file is None:
        raise BrokerError(f'no Python module "{module}" was found. Install it, or add its folder to PYTHONPATH.')
    return file


def find_without_running(module: str) -> ModuleSpec | None:
    top, *inner = module.split(".")
    found = None
    with contextlib.suppress(ValueError):  # an empty name, or a module that was made without a spec
        found = importlib.util.find_spec(top)
    for name in inner:
        found = found and PathFinder.find_spec(name, list(found.submodule_search_locations or ()))
    return found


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
