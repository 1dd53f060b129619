"""An episode that starts in a new interpreter. In a trial, it also tells the worker what the server has imported."""

from __future__ import annotations

import json
import os
import sys
import threading

from .command import Command
from .plan import Plan


def main(trial: int | None = None) -> None:
    command = Command(Plan.read().arguments)
    command.prepare()
    if trial is not None:
        os.set_inheritable(trial, False)
        threading.Thread(target=_report_when_asked, args=(trial,), daemon=True).start()
    command.run()


def _report_when_asked(trial: int) -> None:
    os.read(trial, 1)
    report = {"modules": imported_modules(), "variables": dict(os.environ)}
    with open(trial, "w") as file:
        print(json.dumps(report), file=file)


def imported_modules() -> dict[str, str]:
    """Each one's name and file."""
    found = {}
    for name, module in sys.modules.copy().items():
        try:
            file = object.__getattribute__(module, "__file__")  # which does not wake a lazy module
        except AttributeError:
            continue
        if isinstance(file, str) and name not in ("__main__", "__mp_main__"):
            found[name] = file
    return found
