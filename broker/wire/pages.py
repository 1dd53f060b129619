"""A catalog in pages of about a mebibyte, so that no message, and no turn of an event loop, grows with it."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from broker.episodes import MAX_BODY_BYTES, MIB, Catalog, Task
from broker.wire import broker_pb2 as pb
from broker.wire import codec

_PAGE_BYTES = MIB
_PAGE_TASKS = 2048


class Gathered:
    """The tasks of one catalog, from pages that may repeat."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []

    def add(self, start: int, tasks: Sequence[pb.Task]) -> None:
        known = len(self.tasks) - start
        if known >= 0:
            self.tasks.extend(map(codec.decode_task, tasks[known:]))


def page_at(tasks: Sequence[Task], start: int) -> list[pb.Task]:
    """At least one task, unless none is left. A task that is larger than a page has one to itself."""
    page: list[pb.Task] = []
    size = 0
    for index in range(start, min(start + _PAGE_TASKS, len(tasks))):
        task = codec.encode_task(tasks[index])
        size += task.ByteSize()
        if page and size > _PAGE_BYTES:
            break
        page.append(task)
    return page


async def pages_of(tasks: Sequence[Task]) -> AsyncIterator[list[pb.Task]]:
    """The event loop has a turn after each."""
    start = 0
    while page := page_at(tasks, start):
        yield page
        start += len(page)
        await asyncio.sleep(0)


def encode_without_tasks(catalog: Catalog) -> pb.Catalog:
    return codec.encode_catalog(replace(catalog, tasks=()))


async def encode_whole(catalog: Catalog, into: pb.Catalog) -> bool:
    """For a client that asks for no pages. Returns False if the tasks are more than one message takes."""
    into.CopyFrom(encode_without_tasks(catalog))
    size = 0
    async for page in pages_of(catalog.tasks):
        size += sum(task.ByteSize() for task in page)
        if size > MAX_BODY_BYTES:
            return False
        into.tasks.extend(page)
    return True


async def digest_of(catalog: Catalog) -> str:
    """The SHA-256 of the catalog as one message, whose bytes are those of its tasks and then those of the rest."""
    digest = hashlib.sha256()
    async for page in pages_of(catalog.tasks):
        for task in page:
            task.lane = ""  # workers agree on their tasks, whichever lane each can play them in
        digest.update(pb.Catalog(tasks=page).SerializeToString(deterministic=True))
    digest.update(encode_without_tasks(catalog).SerializeToString(deterministic=True))
    return digest.hexdigest()
