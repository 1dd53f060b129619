"""Keeps a bundle's worker processes running on the broker's own host.

Workers run in sessions of their own, so that Ctrl-C reaches only the broker and a killed broker leaves them playing.
The next broker on the same state folder takes over those that survived, and reaps the rest. With `renews`, it also
replaces them, since they may run older code: each takes no more episodes once a new worker is ready in its place.
"""

import asyncio
import logging
import os
import pickle
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from broker.console.options import ENV_PREFIX, LogOptions
from broker.episodes import Health
from broker.launchers.launched_workers import LEAVING, POLL_INTERVAL, ExitGrace, LaunchedWorkers
from broker.workers.cleanup.descendants import TAG_VARIABLE, set_limit_tag
from broker.workers.scratch import Owner, Scratch, is_alive, new_worker_id
from broker.workers.worker import Assignment

_FOLDER_INTERVAL = 1.0

log = logging.getLogger(__name__)


@dataclass
class _Child:
    scratch: Scratch
    process: subprocess.Popen[bytes] | None
    """None if an earlier broker started it."""
    survivor: Owner | None = None
    """Read once, since its record may be removed while it runs."""
    grace: ExitGrace = field(default_factory=ExitGrace)
    folder_seen_at: float = 0.0
    keeps_files: bool = False

    def exit_cause(self) -> str | None:
        if self.process is None:
            return None if self.survivor and is_alive(self.survivor.process) else "ended"
        status = self.process.poll()
        if status is None:
            return None
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


class LocalLauncher:
    def __init__(
        self,
        workers: LaunchedWorkers,
        root: Path,
        template: Assignment,
        logs: LogOptions,
        survivors: list[Scratch],
        *,
        renews: bool,
        spawns: bool,
    ) -> None:
        """Without `spawns`, it only sees the survivors through their episodes."""
        self._workers = workers
        self._root = root
        self._template = template
        self._logs = logs
        self._children = {scratch.worker_id: _Child(scratch, None, scratch.owner()) for scratch in survivors}
        self._outdated = set(self._children) if renews else set()
        self._spawns = spawns

    async def run(self) -> None:
        closing = self._workers.closing
        while not closing.is_set() or Health.GONE in map(self._workers.health, self._children):
            for worker_id, child in list(self._children.items()):
                await self._look_at(worker_id, child)
            if not closing.is_set():
                self._keep(self._wanted())
            await asyncio.sleep(POLL_INTERVAL)

    async def _look_at(self, worker_id: str, child: _Child) -> None:
        cause = child.exit_cause()
        health = self._workers.health(worker_id)
        if cause is None and child.grace.has_run_out(health, time.monotonic()):
            cause = "was ended"
        if cause:
            await asyncio.to_thread(child.scratch.reap)
            if child.process:
                await asyncio.to_thread(child.process.wait)
            del self._children[worker_id]
            self._workers.exited(worker_id, cause)
        elif health is Health.READY:
            await self._look_at_folder(worker_id, child)

    async def _look_at_folder(self, worker_id: str, child: _Child) -> None:
        """Replaces a worker whose deploys would fail for want of its folder."""
        if time.monotonic() - child.folder_seen_at < _FOLDER_INTERVAL:
            return
        child.folder_seen_at = time.monotonic()
        child.keeps_files = child.keeps_files or await asyncio.to_thread(child.scratch.holds_files)
        if not child.keeps_files:
            return
        trouble = await asyncio.to_thread(child.scratch.trouble, self._root)
        if trouble:
            log.warning("%s %s, so its worker is replaced", child.scratch.folder, trouble, extra={"worker": worker_id})
            self._workers.retire(worker_id)

    def _wanted(self) -> int:
        count = self._workers.table.workers
        if not (self._spawns and count):
            return 0
        return count + self._workers.added + self._workers.has_suspects

    def _keep(self, wanted: int) -> None:
        workers = self._workers
        staying = [worker for worker in self._children if workers.health(worker) not in LEAVING]
        busiest_first = sorted(staying, key=workers.held, reverse=True)
        outdated = [worker for worker in busiest_first if worker in self._outdated and not workers.is_finishing]
        current = [worker for worker in busiest_first if worker not in outdated]
        unready = wanted - sum(workers.health(worker) is Health.READY for worker in current)
        for worker_id in (*current[wanted:], *outdated[max(0, unready) :]):
            workers.retire(worker_id)
        if workers.may_launch(map(workers.health, self._children)):
            for _ in range(wanted - len(current)):
                self._spawn()

    def _spawn(self) -> None:
        assignment = replace(self._template, id=new_worker_id())
        scratch = Scratch.make(self._root, assignment.id, assignment.bundle)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
        self._workers.expect(assignment.id)
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "broker.workers.child"],
                stdin=subprocess.PIPE,
                stdout=sys.stderr,
                env=environment | {TAG_VARIABLE: assignment.id},
                start_new_session=True,
            )
            self._children[assignment.id] = _Child(scratch, process)
            assert process.stdin
            with process.stdin:  # a pipe, so that the token is in no command line or environment
                set_limit_tag(process.pid, assignment.id)  # it starts nothing before it has read this pipe
                scratch.hand_to(process.pid, assignment.bundle, assignment.version)
                pickle.dump((assignment, scratch, self._logs), process.stdin)
        except OSError as error:
            scratch.reap()
            self._workers.exited(assignment.id, f"could not be started: {error}")
