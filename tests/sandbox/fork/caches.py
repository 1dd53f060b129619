"""Keeps the images that tests build out of the user's cache."""

import functools
import os
import subprocess
from pathlib import Path

from tests.stack import BIN


@functools.cache
def _uv_cache():
    return subprocess.check_output([BIN / "uv", "cache", "dir"], text=True).strip()


def cache_in(folder):
    """Variables that put the image cache in `folder`. uv keeps its own downloads, and fetches no Python."""
    return {"XDG_CACHE_HOME": str(folder), "UV_CACHE_DIR": _uv_cache(), "UV_PYTHON_DOWNLOADS": "never"}


def shared_cache(tmp_path_factory):
    """As `cache_in`, with one folder for all the processes of a run. $TESTS_CACHE names one that outlasts it."""
    return cache_in(Path(os.environ.get("TESTS_CACHE") or run_folder(tmp_path_factory) / "cache"))


def run_folder(tmp_path_factory):
    ours = tmp_path_factory.getbasetemp()
    return ours.parent if "PYTEST_XDIST_WORKER" in os.environ else ours
