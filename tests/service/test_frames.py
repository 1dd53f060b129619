"""Arbitrary frames on both streams, beside a rollout that must not notice."""

import asyncio
import contextlib
import math
import secrets

import grpc
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from broker.client import Client
from broker.episodes import MAX_ARGUMENT_BYTES, Kind
from broker.sources.spec import SourceSpec
from broker.sources.versions.version import Version
from broker.wire import broker_pb2 as pb
from broker.wire.broker_pb2_grpc import BrokerServiceStub
from broker.wire.stream import MAX_MESSAGE_BYTES
from tests.counting import SOURCE
from tests.stack import status, until_usage

seeded = settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
LIKELY = {"split": "all", "tool": "increment", "bundle": "", "task_id": "", "client": "c", "worker": "w"}


def messages(descriptor, depth=0):
    """Any message of this type, often with values that get past the first checks."""
    fields = {}
    for field in descriptor.fields:
        if field.message_type and (field.message_type.GetOptions().map_entry or depth > 2):
            continue
        if field.message_type:
            values = messages(field.message_type, depth + 1)
        elif field.type == field.TYPE_STRING:
            values = st.just(LIKELY.get(field.name, "x")) | st.text(max_size=4) | st.just("x" * 300)
        elif field.type == field.TYPE_BYTES:
            values = st.sampled_from([b"{}", b"[]", b"[1]"]) | st.binary(max_size=4)
        elif field.type == field.TYPE_DOUBLE:
            values = st.floats()
        else:
            values = st.booleans() if field.type == field.TYPE_BOOL else st.integers(0, 3) | st.just(2**32 - 1)
        fields[field.name] = st.lists(values, max_size=2) if field.is_repeated else values
    plain = {name: values for name, values in fields.items() if not descriptor.fields_by_name[name].containing_oneof}
    choices = [st.fixed_dictionaries({name: fields[name]}, optional=plain) for name in fields if name not in plain]
    return st.one_of(choices) if len(choices) > 1 else st.fixed_dictionaries({}, optional=fields)


async def until_answered(call, last):
    while (batch := await call.read()) is not grpc.aio.EOF:
        if any(frame.id == last for frame in batch.frames):
            return True
    return False


@seeded
@given(frames=st.lists(st.tuples(messages(pb.Request.DESCRIPTOR), st.booleans()), max_size=12))
def test_no_frame_from_a_client_breaks_its_stream_or_the_broker(served, frames):
    async def send():
        episode = secrets.token_hex(16)
        seed = pb.Request(id=9, episode=episode, seed=pb.Seed(task=pb.Task(split="all")))
        requests = [pb.Request(**fields | ({"episode": episode} if is_ours else {})) for fields, is_ours in frames]
        last = pb.Request(id=99, episode=episode, close=pb.Failure())
        async with grpc.aio.insecure_channel(served.broker.address) as channel:
            call = BrokerServiceStub(channel).Play()
            await call.write(pb.PlayRequest(frames=[pb.Request(hello=pb.Hello(client="c")), seed, *requests, last]))
            assert await until_answered(call, 99)

    asyncio.run(send())


@seeded
@given(
    rpc=st.sampled_from(["Play", "Work", "Describe", "Status", "Warm", "ListEpisodes", "ListTasks"]),
    raw=st.binary(max_size=30),
)
def test_bytes_that_are_no_message_end_only_their_own_call(served, rpc, raw):
    served.stack.expected_error = "DecodeError"  # which gRPC logs before any code of ours runs

    async def send():
        async with grpc.aio.insecure_channel(served.broker.address) as channel:
            call = channel.stream_stream(f"/episode_broker.v1.BrokerService/{rpc}")(iter([raw]))
            with contextlib.suppress(grpc.aio.AioRpcError):
                await call.read()
        assert (await status(served.broker))["bundles"]

    asyncio.run(send())


async def test_no_report_from_a_worker_crashes_the_broker_or_leaves_a_slot_held(stack):
    broker = await stack.broker("--workers=0", "--replay")

    async def impersonate(reports):
        async with Client(broker.address) as client, grpc.aio.insecure_channel(broker.address) as channel:
            call = BrokerServiceStub(channel).Work()
            catalog = pb.Catalog(tasks=[pb.Task(split="all")])
            ready = pb.Ready(digest=Version.read(SourceSpec(SOURCE)).digest, catalog=catalog)
            await call.write(pb.WorkRequest(frames=[pb.Report(join=pb.Join(worker="w")), pb.Report(ready=ready)]))
            async with client.play("", "all", 0) as episode:
                asked = asyncio.gather(episode.call("read"), episode.verify(), return_exceptions=True)
                slots = []
                while not (slots or asked.done()):
                    slots = [frame.slot for frame in (await call.read()).frames if frame.HasField("start")]
                frames = [
                    pb.Report(**fields | {"slot": slots[0]} if ours and slots else fields) for fields, ours in reports
                ]
                await call.write(pb.WorkRequest(frames=[*frames, pb.Report(broken="done")]))
                while await call.read() is not grpc.aio.EOF:
                    pass
            verdict = (await asked)[1]
            assert verdict.failure or math.isfinite(verdict.reward)

    started = st.just(({"started": {}, "tools": b"[]"}, True))

    @settings(seeded, max_examples=60)
    @given(reports=st.lists(started | st.tuples(messages(pb.Report.DESCRIPTOR), st.booleans()), max_size=8))
    def check(reports):
        asyncio.run(impersonate(reports))

    await asyncio.to_thread(check)
    await until_usage(broker, held_slots=0, queued=0)


def batch_of(size):
    """A valid batch of just so many bytes, which asks for an answer."""

    def padded(padding):
        call = pb.Request(id=99, episode="0" * 32, call=pb.Call(tool="read", arguments=bytes(padding)))
        return pb.PlayRequest(frames=[pb.Request(hello=pb.Hello(client=secrets.token_hex(8))), call])

    framing = padded(size).ByteSize() - size
    batch = padded(size - framing)
    assert batch.ByteSize() == size
    return batch


async def is_answered(broker, batch):
    async with grpc.aio.insecure_channel(broker.address) as channel:
        call = BrokerServiceStub(channel).Play()
        try:
            await call.write(batch)
            return await until_answered(call, 99)
        except grpc.aio.AioRpcError:
            return False


async def test_a_frame_past_a_limit_is_refused_and_others_play_on(served):
    async with Client(served.broker.address) as client, client.play("", "all", 1) as episode:
        assert "over the limit" in (await episode.call("increment", bytes(MAX_ARGUMENT_BYTES + 1))).text
        async with client.play("", "all", 0) as huge:
            assert (await huge.verify("x" * MAX_MESSAGE_BYTES)).failure.kind == Kind.TOO_LARGE
        assert await is_answered(served.broker, batch_of(MAX_MESSAGE_BYTES))
        assert not await is_answered(served.broker, batch_of(MAX_MESSAGE_BYTES + 1))
        await episode.call("increment")
        assert (await episode.verify()).reward == 1.01
