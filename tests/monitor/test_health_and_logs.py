import asyncio
import json
import signal

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from broker.client import Client
from broker.episodes import Kind
from broker.wire import broker_pb2 as pb
from tests import counting
from tests.monitor.watching import ESCAPES, break_an_episode, scrape
from tests.stack import Rollout, until

SERVICE = "episode_broker.v1.BrokerService"
FORGERY = f'broke\n2030-01-01T00:00:00.000+00:00 error forged\n{{"level": "error"}}\u2028{ESCAPES}'


async def test_reflection_is_enough_to_call_the_broker_and_health_follows_a_drain(stack):
    broker = await stack.broker(source=f"count={counting.SOURCE}")
    with grpc.insecure_channel(broker.address, [("grpc.enable_http_proxy", 0)]) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
        service = descriptor_pool.DescriptorPool(database).FindServiceByName(SERVICE)
        assert set(service.methods_by_name) == set(pb.DESCRIPTOR.services_by_name["BrokerService"].methods_by_name)
        reply_type = message_factory.GetMessageClass(service.methods_by_name["Status"].output_type)
        assert reply_type.FromString(channel.unary_unary(f"/{SERVICE}/Status")(b"")).bundles[0].name == "count"

        def health():
            check = health_pb2_grpc.HealthStub(channel).Check
            return {check(health_pb2.HealthCheckRequest(service=name)).status for name in ("", SERVICE)}

        assert health() == {health_pb2.HealthCheckResponse.SERVING}
        async with Client(broker.address) as client, client.play(split="all"):
            await client.drain(600)
            await until(lambda: health() == {health_pb2.HealthCheckResponse.NOT_SERVING})


async def test_a_healthy_run_logs_nothing_and_the_facade_is_ready_only_while_linked(stack, session):
    broker = await stack.broker()
    facade = await stack.facade(broker)

    async def answers(path, wanted):
        async with session.get(facade.url + path) as reply:
            return reply.status == wanted

    await asyncio.gather(*(Rollout(session, facade).count_to(2) for _ in range(30)))
    assert await answers("/ready", 200)
    assert (await scrape(session, facade.url))("gym_facade_broker_up") == 1
    for process in (broker, facade):
        assert process.output == f"listening on {process.address}\n"

    broker.signal(signal.SIGINT)
    await until(lambda: answers("/ready", 503))
    assert await answers("/", 200)
    assert (await scrape(session, facade.url))("gym_facade_broker_up") == 0
    await broker.ended()
    broker.start()
    await until(lambda: answers("/ready", 200))


@pytest.mark.parametrize("as_json", [False, True])
async def test_a_mask_is_one_log_entry_with_its_episode_and_job_whatever_its_reason_holds(stack, as_json):
    broker = await stack.broker(*["--log-json"] * as_json, source=f"count={counting.SOURCE}")
    async with Client(broker.address, job="train\nforged") as client:
        episode = await break_an_episode(client, FORGERY)
    lines = [line for line in broker.output.splitlines() if not line.startswith("listening on")]
    assert all(line.isprintable() for line in lines)
    [line] = [line for line in lines if "masked (" in line]
    if as_json:
        entries = [json.loads(each) for each in lines]
        entry = entries[lines.index(line)]
        assert entry.items() >= {"level": "warning", "episode": episode, "job": "train\nforged"}.items()
        assert Kind.ENVIRONMENT_ERROR in entry["message"] and FORGERY in entry["message"]
    else:
        assert line.endswith(f" bundle=count job=train\\nforged episode={episode}")
        assert not any(each.startswith(("2030", "{", "forged")) for each in lines)
