"""A hand-started worker's stand-ins: its own command, run again to serve another version of its bundle.

A process serves one version, so a worker cannot turn to a new one while the old has episodes. `broker.core.stand_ins`
says when one is wanted. None outlives its worker by more than a drain.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

import psutil

from broker.workers.marks import set_limit_mark
from broker.workers.scratch import is_alive, new_worker_id

_VARIABLE = "EPISODE_STAND_IN"
"""Holds the worker's process id and the version, with a space between."""
_WATCH_INTERVAL = 0.25


class StandIns:
    """Make it before a source can change the environment or the working directory."""

    def __init__(self) -> None:
        self._environment: Mapping[str, str] = dict(os.environ)
        self._folder = os.getcwd()
        self._started: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, bundle: str, version: str) -> None:
        self._started = {name: process for name, process in self._started.items() if process.poll() is None}
        if version not in self._started:
            self._started[version] = subprocess.Popen(
                command_for(bundle),
                stdin=subprocess.DEVNULL,
                cwd=self._folder,
                env={**self._environment, _VARIABLE: f"{os.getpid()} {version}"},
            )
            set_limit_mark(self._started[version].pid, new_worker_id())  # or it would be reaped with this worker


def command_for(bundle: str) -> list[str]:
    """This worker's own, held to its bundle, since the broker may have gained others."""
    flag = f"--bundle={bundle}"
    named = [flag] if bundle and flag not in sys.orig_argv else []
    return [sys.executable, *sys.orig_argv[1:], *named]


def own_role() -> tuple[int, str]:
    """The process id of the worker that this process stands in for, and the version. 0 and "" if it is no stand-in."""
    worker, _, version = os.environ.get(_VARIABLE, "0").partition(" ")
    return int(worker), version


def drain_after(worker: int) -> None:
    """Sends this process SIGTERM once that worker has ended."""

    def watch() -> None:
        while os.getppid() == worker:
            time.sleep(_WATCH_INTERVAL)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def drain_all() -> None:
    """Returns when they have ended. They are looked for, since a worker that has run again has forgotten them."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.environ().get(_VARIABLE, "").startswith(f"{os.getpid()} "):
                child.terminate()
                found.append(child)
    while any(map(is_alive, found)):
        time.sleep(_WATCH_INTERVAL)
