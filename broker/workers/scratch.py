"""A worker's folder, and cleaning up after a worker that could not.

Every process that a worker starts inherits a marker in its environment, and every file that its source makes is in its
folder. Reaping kills what carries the marker or works in the folder, then removes the folder.
"""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import psutil

MARKER = "EPISODE_BROKER_WORKER_ID"


def new_worker_id() -> str:
    return secrets.token_hex(6)


class Owner(NamedTuple):
    process: psutil.Process
    bundle: str


@dataclass(frozen=True)
class Scratch:
    folder: Path

    @classmethod
    def all_in(cls, root: Path) -> list[Self]:
        return [cls(record.parent) for record in sorted(root.glob("*/owner.json"))]

    @property
    def worker_id(self) -> str:
        return self.folder.name

    @property
    def files(self) -> Path:
        """Where the source keeps its own."""
        return self.folder / "files"

    def create(self, pid: int, bundle: str) -> None:
        """Records whose folder this is. Call it again to hand it to another process."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.files.mkdir(exist_ok=True)
        draft = self.folder / "owner.new"
        draft.write_text(json.dumps({"pid": pid, "started": psutil.Process(pid).create_time(), "bundle": bundle}))
        draft.replace(self.folder / "owner.json")

    def owner(self) -> Owner | None:
        """The worker and its bundle, if it still runs."""
        try:
            record = json.loads((self.folder / "owner.json").read_text())
            process = psutil.Process(record["pid"])
            same = abs(process.create_time() - record["started"]) < 2  # process ids are reused
            if not same or process.status() == psutil.STATUS_ZOMBIE:
                return None
            return Owner(process, record["bundle"])
        except (OSError, ValueError, psutil.Error):
            return None

    def reap(self) -> None:
        for _ in range(100):  # again, in case one forked as it was killed
            found = [process for process in psutil.process_iter() if self._owns(process)]
            if not found:
                break
            for process in found:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _owns(self, process: psutil.Process) -> bool:
        try:
            if process.pid == os.getpid():
                return False
            if process.environ().get(MARKER) == self.worker_id:
                return True
            # A person's shell may be looking around in there.
            return Path(process.cwd()).is_relative_to(self.files.resolve()) and not process.terminal()
        except (psutil.Error, OSError):
            return False


@contextlib.contextmanager
def self_cleaning(root: Path, worker_id: str) -> Iterator[Scratch]:
    """This process's folder, for a worker that no broker launched. A janitor reaps it however this process ends."""
    for stale in Scratch.all_in(root):
        if stale.owner() is None:
            stale.reap()
    scratch = Scratch(root / worker_id)
    scratch.create(os.getpid(), "")
    janitor = [sys.executable, "-P", __file__, str(scratch.folder)]
    with subprocess.Popen(janitor, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        os.environ[MARKER] = worker_id
        try:
            yield scratch
        finally:
            del os.environ[MARKER]
            process.communicate(b"\n")  # returns when the janitor has finished


if __name__ == "__main__":
    if os.fork() == 0:  # out of the worker's family, which a scheduler may kill as one
        sys.stdin.readline()
        Scratch(Path(sys.argv[1])).reap()
