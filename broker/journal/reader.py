"""Questions about a running broker's journal, answered without making calls wait.

A search may parse a million events, which a thread would do while it holds the GIL. So each is a process of its own,
which gives way to whatever else wants the CPU, and ends with its caller. One episode's timeline is found by index.
"""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import TypeVar

from google.protobuf.message import Message

from broker.episodes import BrokerError
from broker.journal import scan
from broker.journal.damage import noting_damage
from broker.journal.episodes import list_episodes
from broker.journal.file import FILE_NAME, Damaged
from broker.journal.store import Store
from broker.journal.writer import Journal
from broker.wire import broker_pb2 as pb

_MAX_SCANS = 4
NICENESS = 10

Answer = TypeVar("Answer", bound=Message)


class Reader:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._scans = asyncio.Semaphore(_MAX_SCANS)

    def episodes(self, query: pb.ListEpisodesRequest) -> AsyncGenerator[pb.ListEpisodesResponse, None]:
        return self._timeline(query) if query.episode else self._scan(query, pb.ListEpisodesResponse)

    def tasks(self, query: pb.ListTasksRequest) -> AsyncGenerator[pb.ListTasksResponse, None]:
        return self._scan(query, pb.ListTasksResponse)

    async def _timeline(self, query: pb.ListEpisodesRequest) -> AsyncGenerator[pb.ListEpisodesResponse, None]:
        folder = await self._journal.flushed_folder()

        def read() -> list[pb.ListEpisodesResponse]:
            with noting_damage(folder), contextlib.closing(Store(folder)) as store:
                return list(list_episodes(store, query))

        for episode in await asyncio.to_thread(read):
            yield episode

    async def _scan(self, query: Message, answer_type: type[Answer]) -> AsyncGenerator[Answer, None]:
        async with self._scans, _scanning(await self._journal.flushed_folder(), query) as answers:
            with contextlib.suppress(asyncio.IncompleteReadError):  # the exit status tells whether that was all
                while True:
                    (length,) = scan.LENGTH.unpack(await answers.readexactly(scan.LENGTH.size))
                    yield answer_type.FromString(await answers.readexactly(length))


@contextlib.asynccontextmanager
async def _scanning(folder: Path, query: Message) -> AsyncIterator[asyncio.StreamReader]:
    """Not by uvloop's subprocesses, which would copy the broker's memory map and run gRPC's fork hooks."""
    question = query.SerializeToString().hex()
    command = [sys.executable, "-P", "-m", scan.__name__, str(folder), query.DESCRIPTOR.name, question]
    with contextlib.ExitStack() as stack:
        try:
            ours, theirs = socket.socketpair()
            stack.enter_context(ours)
            with theirs:
                process = Popen(command, stdin=DEVNULL, stdout=theirs.fileno(), stderr=PIPE, process_group=0)
        except OSError as error:
            raise BrokerError(f"cannot start a process to read the journal: {error.strerror}.") from None
        stack.enter_context(noting_damage(folder))
        stack.enter_context(process)
        stack.callback(process.kill)
        with contextlib.suppress(OSError):  # it has ended already, and its status says why
            os.setpriority(os.PRIO_PROCESS, process.pid, NICENESS)
        answers, writer = await asyncio.open_unix_connection(sock=ours)
        stack.callback(writer.close)
        yield answers

        _, complaint = await asyncio.to_thread(process.communicate)
        if process.returncode:
            last_line = complaint.decode(errors="replace").strip().rpartition("\n")[2]
            if process.returncode == scan.DAMAGED:
                raise Damaged(folder / FILE_NAME, last_line)
            raise BrokerError(last_line or "the process that read the journal was killed. Try again.")
