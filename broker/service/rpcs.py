"""The RPCs: each is handed to the part of the broker that it concerns."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from broker.episodes import MAX_NAME_LENGTH, BrokerError, EpisodeFailed, TaskIndex
from broker.journal.store import Store
from broker.pool.pool import MAX_WAITING
from broker.service.broker import Broker
from broker.service.bundles import Served
from broker.service.plays import Caller
from broker.service.roster import Member, Roster
from broker.wire import broker_pb2 as pb
from broker.wire import codec
from broker.wire.stream import MAX_HEARTBEAT, Stream

Context = grpc.aio.ServicerContext[Any, Any]
_PAGE = 200


@contextlib.asynccontextmanager
async def _explained(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except (BrokerError, EpisodeFailed) as error:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, codec.valid(str(error)[:2000]))


class Rpcs:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._streams: set[Stream[Any]] = set()
        self._finished = False

    def finish_streams(self) -> None:
        """At shutdown: the last verdicts leave, and then each stream ends."""
        self._finished = True
        for stream in self._streams:
            stream.finish()

    async def _run(self, context: Context, stream: Stream[Any], receive: Callable[[Any], None]) -> None:
        try:
            # Left to the first write, which may be cancelled, gRPC would try to send this twice and log an error.
            await context.send_initial_metadata(())
        except grpc.aio.BaseError:
            return await asyncio.sleep(MAX_HEARTBEAT)  # the peer has gone, and gRPC is about to cancel us
        if not self._finished:
            self._streams.add(stream)
            try:
                await stream.run(receive)
            finally:
                self._streams.remove(stream)

    async def Play(self, _: object, context: Context) -> None:
        clients = self._broker.clients
        caller = Caller(Stream(context, pb.PlayResponse, MAX_HEARTBEAT))
        try:
            await self._run(context, caller.stream, lambda frame: clients.receive(caller, frame))
        finally:
            clients.hang_up(caller)

    async def Work(self, _: object, context: Context) -> None:
        stream = Stream[pb.Command](context, pb.WorkResponse, MAX_HEARTBEAT)
        joined: tuple[Roster, Member] | None = None

        def receive(report: pb.Report) -> None:
            nonlocal joined
            if joined:
                return joined[0].receive(joined[1], stream, report)
            join = report.join
            try:
                if not 0 < len(join.worker) <= MAX_NAME_LENGTH or len(join.host) > MAX_NAME_LENGTH:
                    raise BrokerError("a stream begins with a join that names its worker.")
                served = self._broker.bundles.named(join.bundle)
            except BrokerError as error:
                stream.send(pb.Command(dismiss=str(error)))
                return stream.finish()
            if served.closing.is_set():
                return stream.cut("the broker is shutting down")
            roster = self._broker.rosters[served.name]
            joined = roster, roster.join(stream, join)

        try:
            await self._run(context, stream, receive)
        finally:
            if joined:
                joined[0].hang_up(joined[1], stream)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        async with _explained(context):
            served = self._broker.bundles.named(request.bundle)
            return pb.DescribeResponse(bundle=served.name, catalog=codec.encode_catalog(_index(served).catalog))

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        return self._broker.status()

    async def Warm(self, request: pb.WarmRequest, context: Context) -> pb.WarmResponse:
        async with _explained(context):
            broker = self._broker
            served = broker.bundles.named(request.bundle)
            index = _index(served)
            if index.catalog.whole_rows:
                raise BrokerError(f'bundle "{served.name}" has no tasks of its own to warm: each row is its own task.')
            if broker.clients.draining or served.retiring:
                raise BrokerError(f'bundle "{served.name}" is shutting down.')
            tasks = [index.find(codec.decode_task(task)) for task in request.tasks]
            tasks += index.split(request.split) if request.split else []
            if (episodes := len(tasks) * request.copies) + len(broker.pool.bundles[served.slots].wishes) > MAX_WAITING:
                raise BrokerError(f"at most {MAX_WAITING} warm episodes can wait. Ask for fewer.")
            broker.pool.warm(served.slots, (task for task in tasks for _ in range(request.copies)), time.monotonic())
            broker.conductor.apply()
            return pb.WarmResponse(episodes=episodes)

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.DrainResponse:
        async with _explained(context):
            if not 0 <= request.timeout < math.inf:
                raise BrokerError("the timeout must be a number of seconds, 0 or more.")
            self._broker.drain(request.timeout if request.HasField("timeout") else None)
            return pb.DrainResponse(open=len(self._broker.conductor.plays))

    async def Reload(self, request: pb.ReloadRequest, context: Context) -> pb.ReloadResponse:
        async with _explained(context):
            await self._broker.reload()
            return pb.ReloadResponse()

    async def ListEpisodes(self, request: pb.ListEpisodesRequest, context: Context) -> None:
        async with _explained(context):
            journal = self._broker.journal
            if journal.folder is None:
                raise BrokerError("this broker keeps no journal. Start it without --no-journal.")
            committed = asyncio.Event()
            journal.after(journal.latest, committed.set)
            await committed.wait()
            episodes = Store(journal.folder).episodes(request)
            while page := await asyncio.to_thread(list, itertools.islice(episodes, _PAGE)):
                for episode in page:
                    await context.write(episode)


def _index(served: Served) -> TaskIndex:
    if served.index is None:
        raise BrokerError(f'bundle "{served.name}" has no worker yet, so its tasks are not known. Start one, or wait.')
    return served.index
