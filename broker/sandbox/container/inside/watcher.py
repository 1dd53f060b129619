"""Holds sandboxes to their limits on memory and disk, for which an ordinary user has no means but to look often.

As under a cgroup, a sandbox that is past a limit loses the process that has taken the most, and lives on.

    NAME/watched.json   its process 1 and its limits
    NAME/passed         the limit that it last passed, written before the kill
    usage.json          what all of them use
"""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ...linux.processes import resident, share_of_memory, written
from . import PASSED, USAGE, WATCHED

_INTERVAL = 0.05
_REST = 20
"""Times as long as a look has taken, so that looking uses little of one core."""
_WALK_INTERVAL = 1.0
_LEAST_GROWTH = 16 * 2**20


class _Sandbox:
    def __init__(self, folder: Path) -> None:
        record = json.loads((folder / WATCHED).read_text())
        self.folder = folder
        self.init: int = record["pid"]
        self.most_memory: int = record["memory"]
        self.most_disk: int = record["disk"]
        self.namespace = os.open(f"/proc/{self.init}/ns/pid", os.O_RDONLY)  # held, so that its name is not used again
        self.name = os.readlink(f"/proc/self/fd/{self.namespace}")
        self.processes: list[int] = []
        self.memory = 0
        self.disk = 0
        self._first_excess = 0
        """What it used when it was found past its limit on disk, the first time or after a kill."""

    def check_memory(self) -> None:
        """Resident sizes are quick to read, but count a page for every process that shares it."""
        sizes = [resident(pid) for pid in self.processes]
        if sum(whole for whole, _ in sizes) <= self.most_memory:
            self.memory = sum(unshared for _, unshared in sizes)
            return
        shares = {pid: share_of_memory(pid) for pid in self.processes}
        if sum(shares.values()) > self.most_memory:  # a fork that ended meanwhile left its share to those read later
            shares = {pid: min(share, share_of_memory(pid)) for pid, share in shares.items()}
        while sum(shares.values()) > self.most_memory:
            largest = max(shares, key=shares.__getitem__)
            self._kill(largest, "memory")
            del shares[largest]
        self.memory = sum(shares.values())

    def check_disk(self, used: int) -> None:
        """Only one that goes on growing past its limit loses a process.

        A hog that has ended has left its count to its parent, and a sandbox must be able to make room.
        """
        processes = self.processes
        if used <= self.most_disk:
            self._first_excess = 0
        elif not self._first_excess:
            self._first_excess = used
        elif used >= self._first_excess + _LEAST_GROWTH:
            self._first_excess = 0
            if processes:
                self._kill(max(processes, key=written), "disk")
        self.disk = used

    def _kill(self, pid: int, limit: str) -> None:
        with contextlib.suppress(OSError):  # the disk may be full
            (self.folder / PASSED).write_text(limit)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


class _Watcher:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._sandboxes: dict[str, _Sandbox] = {}
        """By folder. It is replaced and never changed, since both threads read it."""
        self._walk_at = 0.0
        self._taken = 0
        """Of the whole disk, at its least since the last walk."""

    def look_at_memory(self) -> None:
        self._find_sandboxes()
        inits = {sandbox.init for sandbox in self._sandboxes.values()}
        found: dict[str, list[int]] = {}
        for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()} - inits:
            with contextlib.suppress(OSError):
                found.setdefault(os.readlink(f"/proc/{pid}/ns/pid"), []).append(pid)
        for sandbox in self._sandboxes.values():
            sandbox.processes = found.get(sandbox.name, [])
            sandbox.check_memory()

    def look_at_disk(self) -> None:
        """Walks the sandboxes' files now and then, and as soon as the disk has lost more than one of them had left."""
        disk = os.statvfs(self._root)
        taken = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
        began = time.monotonic()
        sandboxes = self._sandboxes
        room = min((each.most_disk - each.disk for each in sandboxes.values()), default=0)
        self._taken = min(self._taken, taken)
        if taken - self._taken < max(room, _LEAST_GROWTH) and began < self._walk_at:
            return
        for name, used in self._walk(list(sandboxes)).items():
            sandboxes[name].check_disk(used)
        self._taken = taken
        self._walk_at = began + max(_WALK_INTERVAL, _REST * (time.monotonic() - began))
        self._publish(list(sandboxes.values()))

    def _find_sandboxes(self) -> None:
        names = set(os.listdir(self._root))
        found = {name: sandbox for name, sandbox in self._sandboxes.items() if name in names}
        for name in self._sandboxes.keys() - names:
            os.close(self._sandboxes[name].namespace)
        for name in names - found.keys():
            with contextlib.suppress(OSError):  # it has yet to start, or has ended
                found[name] = _Sandbox(self._root / name)
        self._sandboxes = found

    def _walk(self, names: list[str]) -> dict[str, int]:
        if not names:
            return {}
        command = ["du", "--summarize", "--block-size=1", "--", *names]
        lines = subprocess.run(command, cwd=self._root, capture_output=True, text=True, errors="replace").stdout
        return {name: int(size) for size, name in map(str.split, lines.splitlines())}

    def _publish(self, sandboxes: list[_Sandbox]) -> None:
        usage = {
            "count": len(sandboxes),
            "processes": sum(len(each.processes) for each in sandboxes),
            "memory": sum(each.memory for each in sandboxes),
            "disk": sum(each.disk for each in sandboxes),
            "most_memory": max((each.memory for each in sandboxes), default=0),
            "most_disk": max((each.disk for each in sandboxes), default=0),
        }
        with contextlib.suppress(OSError):
            (self._root / "draft").write_text(json.dumps(usage))
            (self._root / "draft").rename(self._root / USAGE)


def main() -> NoReturn:
    """A walk over many files takes a while, so it has a thread of its own."""
    watcher = _Watcher(Path.cwd())
    threading.Thread(target=_repeat, args=[watcher.look_at_disk]).start()
    _repeat(watcher.look_at_memory)


def _repeat(look: Callable[[], None]) -> NoReturn:
    """A failure ends the engine, so that no sandbox goes on unwatched."""
    try:
        while True:
            began = time.thread_time()
            look()
            time.sleep(max(_INTERVAL, _REST * (time.thread_time() - began)))
    except BaseException as error:
        print(f"the watcher raised {error!r}", flush=True)
    os._exit(1)
