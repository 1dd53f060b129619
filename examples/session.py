"""A command in a session of its own, so that Ctrl-C reaches only us, and all that it started can be found and ended."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from broker.episodes import BrokerError

_PATIENCE = 600
_STOP_SECONDS = 60


@dataclass(frozen=True)
class Session:
    name: str
    popen: subprocess.Popen
    log: Path

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while True:
            status = self.popen.poll()
            if condition():
                return
            if status is not None or time.monotonic() > deadline:
                raise self.failure("took too long" if status is None else f"ended with status {status}")
            time.sleep(0.2)

    def failure(self, what: str) -> BrokerError:
        # When one server fails Gym interrupts the others, whose tracebacks would bury the cause.
        told = [line for line in self.output.splitlines() if not line.startswith(("  ", "INFO:"))]
        print("\n".join(told[-100:]), file=sys.stderr)
        return BrokerError(f"{self.name} {what}. The end of its log is above.")

    def family(self) -> set[psutil.Process]:
        """By session, because a command that failed may have left orphans."""
        family = set()
        for process in psutil.process_iter():
            with suppress(psutil.NoSuchProcess, ProcessLookupError, PermissionError):
                if os.getsid(process.pid) == self.popen.pid:
                    family |= {process, *process.children(recursive=True)}
        return family

    def stop(self) -> set[psutil.Process]:
        """Interrupts it. Returns those of its family that did not end by themselves, and were killed."""
        family = self.family()
        if self.popen.poll() is None:
            self.popen.send_signal(signal.SIGINT)
        else:  # nobody else will end them: `gym eval reverify` leaves its servers running
            _send(signal.SIGTERM, family)
        self.popen.stdin.close()
        left = outlasting(family)
        _send(signal.SIGKILL, left)
        self.popen.wait()
        return left


@contextmanager
def session(
    name: str, command: Sequence[object], log: Path, cwd: Path, environment: Mapping[str, str]
) -> Iterator[Session]:
    with log.open("wb") as output:
        popen = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=cwd,
            env=environment,
            start_new_session=True,
        )
    started = Session(name, popen, log)
    try:
        yield started
    finally:
        started.stop()


def outlasting(processes: set[psutil.Process]) -> set[psutil.Process]:
    """Those that still run when they have had time to end."""
    deadline = time.monotonic() + _STOP_SECONDS
    while True:
        processes = set(filter(_is_running, processes))
        if not processes or time.monotonic() > deadline:
            return processes
        time.sleep(0.1)


def _send(number: signal.Signals, processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
