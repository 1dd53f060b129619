"""Every worker hashes text alike, so that a set of strings has one order, and a task is one problem, on all of them.

Python reads its seed only as it starts. A worker's children inherit it.
"""

import os
import sys

VARIABLES = {"PYTHONHASHSEED": "0"}


def run_again_if_unseeded() -> None:
    """Call it before anything is read or started. The process keeps its id, its input and its tags."""
    if not VARIABLES.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | VARIABLES)
