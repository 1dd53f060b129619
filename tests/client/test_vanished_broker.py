"""A reload or a search may take any time, but not wait for a host that has gone."""

import asyncio
import contextlib

import grpc
import pytest

from broker.client import Client
from broker.wire import broker_pb2 as pb
from broker.wire import channel
from broker.wire.broker_pb2_grpc import BrokerServiceServicer, add_BrokerServiceServicer_to_server
from broker.wire.channel import SHARED_OPTIONS, BrokerAbsent
from tests.proxy import Proxy
from tests.stack import PATIENCE, until

PING_BYTES = 17


class SlowBroker(BrokerServiceServicer):
    def __init__(self):
        self.asked = asyncio.Barrier(4)
        self.may_answer = asyncio.Event()

    async def _work(self):
        await self.asked.wait()
        await self.may_answer.wait()

    async def Reload(self, request, context):
        await self._work()
        return pb.ReloadResponse(changes=["a change"])

    async def ListEpisodes(self, request, context):
        await context.write(pb.ListEpisodesResponse(episode="first"))
        await self._work()
        await context.write(pb.ListEpisodesResponse(episode="last"))

    async def ListTasks(self, request, context):
        await context.send_initial_metadata(())
        await self._work()
        await context.write(pb.ListTasksResponse())


async def count(answers):
    return len([answer async for answer in answers])


@contextlib.asynccontextmanager
async def waiting_for_answers():
    """A reload and both listings, which the broker has taken through the proxy."""
    broker = SlowBroker()
    server = grpc.aio.server(options=SHARED_OPTIONS)
    add_BrokerServiceServicer_to_server(broker, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with Proxy(f"127.0.0.1:{port}") as proxy:
            client = Client(proxy.address, timeout=2)
            episodes = client.list_episodes(pb.ListEpisodesRequest())
            tasks = client.list_tasks(pb.ListTasksRequest())
            answers = asyncio.gather(client.reload(), count(episodes), count(tasks), return_exceptions=True)
            await broker.asked.wait()
            yield broker, proxy, answers
    finally:
        await server.stop(None)


@pytest.mark.timeout(30)
async def test_they_end_with_an_error_when_the_brokers_host_vanishes():
    async with waiting_for_answers() as (_, proxy, answers):
        proxy.blackhole()
        for error in await answers:
            assert isinstance(error, BrokerAbsent)
            assert str(error).startswith(f"no broker answers at {proxy.address}. ")


async def test_they_outlast_the_timeout_while_the_broker_answers_pings(monkeypatch):
    keepalive = channel._keepalive
    # The answers cross a proxy in this process, which may stand still for longer than they are given.
    patient = dict.fromkeys(["grpc.keepalive_timeout_ms", "grpc.http2.ping_timeout_ms"], PATIENCE * 1000)
    monkeypatch.setattr(channel, "_keepalive", lambda seconds: list((dict(keepalive(seconds)) | patient).items()))
    async with waiting_for_answers() as (broker, proxy, answers):
        more_than_grpc_allows = proxy.passed["up"] + proxy.connections * 7 * PING_BYTES
        await until(lambda: answers.done() or proxy.passed["up"] >= more_than_grpc_allows, "pings")
        broker.may_answer.set()
        assert await answers == [["a change"], 2, 1]
