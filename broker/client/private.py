"""A broker of one's own, on loopback, for the length of a block.

One that crashes is started again at the same address and on the same state folder, so it takes back its workers and
open episodes as any restarted broker does. It ends when its standard input closes, as when its owner is killed.
"""

import contextlib
import logging
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from broker.console.options import ENV_PREFIX
from broker.episodes import BrokerError

_LISTENING = re.compile(r"listening on (\S+)")
_RESTART_PAUSE = 1.0

log = logging.getLogger(__name__)


@contextlib.contextmanager
def private_broker(*arguments: str, venv: Path | None = None, keep_as: str = "") -> Iterator[str]:
    """Runs `episode-broker serve ARGUMENTS` on a free port, from `venv` if there is one, and yields its address.

    Its journal goes with it, unless `keep_as` gives this run a name that no other has.
    """
    with contextlib.closing(_PrivateBroker(arguments, venv, keep_as)) as broker:
        yield broker.start()


class _PrivateBroker:
    def __init__(self, arguments: Sequence[str], venv: Path | None, keep_as: str) -> None:
        self._arguments = arguments
        self._keep_as = keep_as
        self._python = venv / "bin/python" if venv else Path(sys.executable)
        self._environment = _environment(venv)
        self._cwd = Path.cwd()
        self._folder = tempfile.mkdtemp(prefix="episode-broker-")
        self._address = ""
        self._closing = threading.Event()
        self._replacing = threading.Lock()  # so that no process is started after `close` has looked
        self._process = self._spawn()

    def start(self) -> str:
        self._address = _listening_address(self._process)
        threading.Thread(target=self._restart_after_crashes, daemon=True).start()
        return self._address

    def close(self) -> None:
        with self._replacing:
            self._closing.set()
        _end(self._process)
        if os.path.exists(self._folder):
            _end(self._spawn())  # it was down, and only a broker knows how to end the workers that it left

    def _spawn(self) -> subprocess.Popen[str]:
        arguments = [self._folder, self._keep_as, self._address, *self._arguments]
        return subprocess.Popen(
            [self._python, "-P", "-m", "broker.cli.private", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self._cwd,
            env=self._environment,
            start_new_session=True,
        )

    def _restart_after_crashes(self) -> None:
        while True:
            status = self._process.wait()
            if status == 0 or self._closing.is_set():  # 0: somebody drained it, and meant to
                return
            log.error("the broker at %s ended with status %d, and is being started again", self._address, status)
            self._closing.wait(_RESTART_PAUSE)
            with self._replacing:
                if self._closing.is_set():
                    return
                _end(self._process)
                self._process = self._spawn()


def _environment(venv: Path | None) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
    if venv:  # as if activated, because environments start `python` by name
        environment["VIRTUAL_ENV"] = str(venv)
        environment["PATH"] = os.pathsep.join([str(venv / "bin"), *os.get_exec_path()])
    return environment


def _listening_address(process: subprocess.Popen[str]) -> str:
    assert process.stdout
    line = process.stdout.readline()
    listening = _LISTENING.match(line)
    if not listening:
        raise BrokerError(line.strip() or "the broker did not start. Its own error is above.")
    return listening[1]


def _end(process: subprocess.Popen[str]) -> None:
    assert process.stdin and process.stdout
    process.stdin.close()
    process.wait()
    process.stdout.close()
