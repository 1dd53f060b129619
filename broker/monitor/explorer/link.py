"""The broker's side: it starts the process, and passes it one question at a time, as a line of JSON."""

import asyncio
import contextlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE, Popen

from broker.episodes import BrokerError
from broker.journal.reader import NICENESS
from broker.journal.writer import Journal
from broker.monitor.explorer import Answer, Question, process


class Explorer:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._thread = ThreadPoolExecutor(1, "explorer")
        """So that an answer is read even if its asker has gone."""
        self._process: Popen[bytes] | None = None
        if journal.folder:  # at once, so that it has read a long journal by the time that somebody asks
            self._thread.submit(self._running, journal.folder)

    async def ask(self, question: Question) -> Answer:
        try:
            folder = await self._journal.flushed_folder()
            return await asyncio.wrap_future(self._thread.submit(self._exchange, folder, question))
        except BrokerError as error:
            return process.unreadable(question, error)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self._process:
            self._process.kill()
        self._thread.shutdown()
        self._end()

    def _exchange(self, folder: Path, question: Question) -> Answer:
        try:
            running = self._running(folder)
            assert running.stdin and running.stdout
            running.stdin.write(json.dumps(question).encode() + b"\n")
            running.stdin.flush()
            return Answer(*json.loads(running.stdout.readline()))
        except (OSError, ValueError):
            self._end()
            raise BrokerError("the process that reads the journal has ended, or cannot start. Try again.") from None

    def _running(self, folder: Path) -> Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._end()
            command = [sys.executable, "-P", "-m", process.__name__, str(folder)]
            self._process = Popen(command, stdin=PIPE, stdout=PIPE, process_group=0)
            os.setpriority(os.PRIO_PROCESS, self._process.pid, max(NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
        return self._process

    def _end(self) -> None:
        if self._process:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
