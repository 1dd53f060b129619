"""A worker's folder, and cleaning up after a worker that could not.

Every process that a worker starts carries its tags, and every file that its source makes is in its folder. Reaping
kills what is tagged or works in the folder, removes the containers that the folder tells of, and only then the folder.
Folders are made in a root, or in one of its spares if the root has no room.
"""

import contextlib
import json
import logging
import os
import secrets
import select
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from broker.console.disks import has_room, is_private, make_spare, remove_empty_spares, spares_in_use, spares_of
from broker.sandbox.container.layers import remove_layers
from broker.workers.cleanup.containers import remove_containers
from broker.workers.cleanup.descendants import is_tagged, tagging

_JANITOR_INTERVAL = 0.5

log = logging.getLogger(__name__)


def new_worker_id() -> str:
    return secrets.token_hex(6)


class Owner(NamedTuple):
    process: psutil.Process
    bundle: str
    version: str


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@dataclass(frozen=True)
class Scratch:
    folder: Path

    @classmethod
    def all_in(cls, root: Path) -> list[Self]:
        places = [root, *spares_in_use(root)]
        return [cls(record.parent) for place in places for record in sorted(place.glob("*/owner.json"))]

    @classmethod
    def make(cls, root: Path, worker_id: str, bundle: str) -> Self:
        """A new folder, which is this process's for now. If no disk takes one, it is only a name: few sources mind."""
        for place in _best_first(root):
            scratch = cls(place / worker_id)
            try:
                if place != root:
                    make_spare(place)
                scratch.create(os.getpid(), bundle)
            except OSError:
                shutil.rmtree(scratch.folder, ignore_errors=True)
                continue
            if place != root:
                log.warning("%s is full or cannot be written, so a worker's files go in %s", root, place)
            return scratch
        remove_empty_spares(root)
        log.warning("neither %s nor a temporary folder can be written, so a worker starts without a folder", root)
        return cls(root / worker_id)

    @property
    def worker_id(self) -> str:
        return self.folder.name

    @property
    def files(self) -> Path:
        """Where the source keeps its own."""
        return self.folder / "files"

    def create(self, pid: int, bundle: str, version: str = "") -> None:
        """Records whose folder this is. Call it again to hand it to another process."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.files.mkdir(exist_ok=True)
        started = psutil.Process(pid).create_time()
        record = {"pid": pid, "started": started, "bundle": bundle, "version": version}
        draft = self.folder / "owner.new"
        draft.write_text(json.dumps(record))
        draft.replace(self.folder / "owner.json")

    def hand_to(self, pid: int, bundle: str, version: str) -> None:
        """As `create`, but a worker can do without the record, which only tells its successors of it."""
        with contextlib.suppress(OSError):
            self.create(pid, bundle, version)

    def owner(self) -> Owner | None:
        """The worker and its bundle, if it still runs."""
        try:
            record = json.loads((self.folder / "owner.json").read_text())
            process = psutil.Process(record["pid"])
            same = abs(process.create_time() - record["started"]) < 2  # process ids are reused
            return Owner(process, record["bundle"], record.get("version", "")) if same and is_alive(process) else None
        except (OSError, ValueError, psutil.Error):
            return None

    def holds_files(self) -> bool:
        try:
            return bool(os.listdir(self.files))
        except OSError:
            return False

    def trouble(self, root: Path) -> str:
        """What keeps a source from working in this folder, if a new one would serve it better."""
        if not os.path.isdir(self.files):
            found = "was removed"
        elif not has_room(self.files):
            found = "is full or cannot be written"
        else:
            return ""
        return found if any(has_room(place) for place in _best_first(root)) else ""

    def reap(self) -> None:
        for _ in range(100):  # again, in case one forked as it was killed
            found = [process for process in psutil.process_iter() if self._owns(process)]
            still_dying = [process for process in found if _kill(process)]
            if not still_dying:
                break
        remove_layers(self.files)
        if remove_containers(self.files):  # else the next start finds the folder, and tries again
            shutil.rmtree(self.folder, ignore_errors=True)

    def _owns(self, process: psutil.Process) -> bool:
        try:
            if process.pid == os.getpid():
                return False
            if is_tagged(process, self.worker_id):
                return True
            # A person's shell may be looking around in there.
            return Path(process.cwd()).is_relative_to(os.path.realpath(self.files)) and not process.terminal()
        except (psutil.Error, OSError):
            return False


def _best_first(root: Path) -> list[Path]:
    spares = [spare for spare in spares_of(root) if is_private(spare) or not os.path.lexists(spare)]
    return sorted([root, *spares], key=has_room, reverse=True)


def _kill(process: psutil.Process) -> bool:
    """Returns whether it has yet to die."""
    was_alive = is_alive(process)
    try:
        process.kill()  # a zombie too, whose other threads may run on
    except psutil.Error:
        return False
    return was_alive


@contextlib.contextmanager
def self_cleaning(root: Path, worker_id: str) -> Iterator[Scratch]:
    """This process's folder, for a worker that no broker launched. A janitor reaps it however this process ends."""
    for stale in Scratch.all_in(root):
        if stale.owner() is None:
            stale.reap()
    scratch = Scratch.make(root, worker_id, "")
    worker = os.getpid()
    janitor = [sys.executable, "-P", "-m", __name__, str(root), str(scratch.folder), str(worker)]
    with subprocess.Popen(janitor, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            with tagging(worker_id):
                yield scratch
        finally:
            if os.getpid() == worker:  # and not a fork of it, on its way out
                process.communicate(b"\n")  # returns when the janitor has finished


def _wait_for_end_of(pid: int) -> None:
    """The input ends with the worker, unless a fork of the worker holds it open."""
    with contextlib.suppress(psutil.NoSuchProcess):
        worker = psutil.Process(pid)
        while is_alive(worker):
            readable, _, _ = select.select([sys.stdin], [], [], _JANITOR_INTERVAL)
            if readable:
                return


def _janitor() -> None:
    root, folder, worker = sys.argv[1:]
    if os.fork() == 0:  # out of the worker's family, which a scheduler may kill as one
        _wait_for_end_of(int(worker))
        Scratch(Path(folder)).reap()
        remove_empty_spares(Path(root))


if __name__ == "__main__":
    _janitor()
