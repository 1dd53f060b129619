"""A snapshot on its way from the broker to a worker on another host: a tar archive, in parts."""

import asyncio
import tarfile
import tempfile
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path

from broker.episodes import MIB
from broker.wire import broker_pb2 as pb


async def pack(snapshot: Path) -> AsyncIterator[pb.FetchResponse]:
    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            await asyncio.to_thread(archive.add, snapshot, snapshot.name)
        file.seek(0)
        while data := await asyncio.to_thread(file.read, MIB):
            yield pb.FetchResponse(data=data)


async def unpack(parts: AsyncIterable[pb.FetchResponse], place: Path) -> None:
    place.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=place) as file:
        async for part in parts:
            file.write(part.data)
        file.seek(0)
        with tarfile.open(fileobj=file) as archive:
            archive.extractall(place, filter="tar")
