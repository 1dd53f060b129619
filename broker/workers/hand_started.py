"""How a hand-started worker replaces itself, since nothing else does: it runs its own command again.

A process serves one version, so a worker cannot turn to a new one while the old has episodes. Until then a *temporary
worker*, its child, serves the new one, as the broker asks. None outlives its parent by more than a drain.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from typing import NoReturn

import psutil

from broker.workers.cleanup.descendants import set_limit_tag
from broker.workers.scratch import is_alive, new_worker_id

_VARIABLE = "EPISODE_STAND_IN"
"""In a temporary worker: its parent's process id and the version, with a space between."""
_WATCH_INTERVAL = 0.25


class OwnCommand:
    """Make it before a source can change the environment or the working directory."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._folder = os.getcwd()
        self._temporary: dict[str, subprocess.Popen[bytes]] = {}

    def start_again(self, bundle: str) -> NoReturn:
        """Under the same process id."""
        os.chdir(self._folder)
        os.execve(sys.executable, _command_for(bundle), self._environment)

    def start_temporary(self, bundle: str, version: str) -> None:
        self._temporary = {name: process for name, process in self._temporary.items() if process.poll() is None}
        if version not in self._temporary:
            self._temporary[version] = subprocess.Popen(
                _command_for(bundle),
                stdin=subprocess.DEVNULL,
                cwd=self._folder,
                env=self._environment | {_VARIABLE: f"{os.getpid()} {version}"},
            )
            set_limit_tag(self._temporary[version].pid, new_worker_id())  # or it would be reaped with this worker


def _command_for(bundle: str) -> list[str]:
    """This worker's own, held to its bundle, since the broker may have gained others."""
    flag = f"--bundle={bundle}"
    named = [flag] if bundle and flag not in sys.orig_argv else []
    return [sys.executable, *sys.orig_argv[1:], *named]


def parent_and_version() -> tuple[int, str]:
    """A temporary worker's. 0 and "" in any other."""
    parent, _, version = os.environ.get(_VARIABLE, "0").partition(" ")
    return int(parent), version


def drain_after(parent: int) -> None:
    """Sends this process SIGTERM once its parent has ended."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_WATCH_INTERVAL)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def drain_temporary_workers() -> None:
    """Returns when they have ended. They are looked for, since a worker that has started again has forgotten them."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.environ().get(_VARIABLE, "").startswith(f"{os.getpid()} "):
                child.terminate()
                found.append(child)
    while any(map(is_alive, found)):
        time.sleep(_WATCH_INTERVAL)
