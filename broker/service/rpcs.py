"""The RPCs. Each frame of a stream becomes an event of the core."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from pathlib import Path
from typing import Any

import grpc

from broker.core.client_stream import ClientStream
from broker.episodes import MAX_BODY_BYTES, MAX_REASON_LENGTH, MIB, BrokerError, EpisodeFailed
from broker.journal.reader import Reader
from broker.service.broker import Broker
from broker.wire import archive, codec, pages
from broker.wire import broker_pb2 as pb
from broker.wire.stream import MAX_HEARTBEAT, Stream

Context = grpc.aio.ServicerContext[Any, Any]
LAST_REPLIES = 2.0
"""Seconds for the last verdicts to leave before the streams are cut."""
_POLL_INTERVAL = 0.01


@contextlib.asynccontextmanager
async def _explained(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except (BrokerError, EpisodeFailed) as error:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, codec.valid(str(error)[:MAX_REASON_LENGTH]))


class Rpcs:
    def __init__(self, broker: Broker, reader: Reader) -> None:
        self._broker = broker
        self._reader = reader
        self._core = broker.core
        self._streams: set[Stream[Any]] = set()
        self._finished = False

    async def hang_up(self) -> None:
        """The last replies leave, and no more frames are taken. Whoever lacks an answer asks the next broker."""
        self._finished = True
        for stream in self._streams:
            stream.finish()
        deadline = time.monotonic() + LAST_REPLIES
        while self._streams:
            await asyncio.sleep(_POLL_INTERVAL)
            for stream in self._streams if time.monotonic() > deadline else ():
                stream.cut("the broker has stopped")

    async def _run(self, context: Context, stream: Stream[Any], receive: Callable[[Any], None]) -> None:
        try:
            # Left to the first write, which may be cancelled, gRPC would try to send this twice and log an error.
            await context.send_initial_metadata(())
        except grpc.aio.BaseError:
            await asyncio.sleep(MAX_HEARTBEAT)  # the peer has gone, and gRPC is about to cancel us
            return
        if not self._finished:
            self._streams.add(stream)
            try:
                await stream.run(receive)
            finally:
                self._streams.remove(stream)

    async def Play(self, _: object, context: Context) -> None:
        connection = Stream[pb.Reply](context, pb.PlayResponse, MAX_HEARTBEAT)
        stream = ClientStream(connection, time.monotonic())
        try:
            await self._run(context, connection, lambda frame: self._core.client_sent(stream, frame, time.monotonic()))
        finally:
            self._core.client_left(stream, time.monotonic())

    async def Work(self, _: object, context: Context) -> None:
        connection = Stream[pb.Command](context, pb.WorkResponse, MAX_HEARTBEAT)
        try:
            await self._run(
                context, connection, lambda report: self._core.worker_sent(connection, report, time.monotonic())
            )
        finally:
            self._core.worker_left(connection, time.monotonic())

    async def Fetch(self, request: pb.FetchRequest, context: Context) -> None:
        async with _explained(context):
            workers = self._core.version_named(request.bundle, request.version)
            if workers is None or not workers.served.version.spec.snapshot:
                raise BrokerError("it has no snapshot of that version. Start the worker again.")
            try:
                async for part in archive.pack(Path(workers.served.version.spec.snapshot)):
                    await context.write(part)
            except OSError as error:
                raise BrokerError(f"its snapshot cannot be packed: {error.strerror}. Give the worker a copy.") from None

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        async with _explained(context):
            served, index = self._core.tasks_of(request.bundle)
            reply = pb.DescribeResponse(bundle=served.name, catalog_digest=served.catalog_digest)
            tasks = index.catalog.tasks
            if request.HasField("start"):
                page = pages.page_at(tasks, request.start)
                reply.catalog.CopyFrom(pages.encode_without_tasks(index.catalog))
                reply.catalog.tasks.extend(page)
                reply.more = request.start + len(page) < len(tasks)
            elif not await pages.encode_whole(index.catalog, reply.catalog):
                raise BrokerError(
                    f'the tasks of bundle "{served.name}" take over {MAX_BODY_BYTES // MIB} MiB, '
                    "so they must be asked for in pages. Set `start`."
                )
            reply.catalog.components[:] = served.components
            return reply

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        return self._broker.status()

    async def Warm(self, request: pb.WarmRequest, context: Context) -> pb.WarmResponse:
        async with _explained(context):
            return pb.WarmResponse(episodes=self._core.warm(request, time.monotonic()))

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.DrainResponse:
        async with _explained(context):
            if not 0 <= request.timeout < math.inf:
                raise BrokerError("the timeout must be a number of seconds, 0 or more.")
            self._broker.drain(request.timeout if request.HasField("timeout") else None)
            return pb.DrainResponse(open=self._core.open_episodes)

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        async with _explained(context):
            cancelled = self._core.cancel(request, time.monotonic())
            await self._broker.journal.flush()  # or a crash would bring them back
            return pb.CancelResponse(cancelled=cancelled)

    async def Reload(self, request: pb.ReloadRequest, context: Context) -> pb.ReloadResponse:
        async with _explained(context):
            return pb.ReloadResponse(changes=map(codec.valid, await self._broker.reload()))

    async def ListEpisodes(self, request: pb.ListEpisodesRequest, context: Context) -> None:
        await _relay(self._reader.episodes(request), context)

    async def ListTasks(self, request: pb.ListTasksRequest, context: Context) -> None:
        await _relay(self._reader.tasks(request), context)


async def _relay(answers: AsyncGenerator[object, None], context: Context) -> None:
    await context.send_initial_metadata(())  # tells the client that we are at work
    async with _explained(context), contextlib.aclosing(answers):
        async for answer in answers:
            await context.write(answer)
