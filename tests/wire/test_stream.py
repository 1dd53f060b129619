"""Two ends of a stream, joined in memory."""

import asyncio
import contextlib

import pytest

from broker.episodes import MIB
from broker.wire import broker_pb2 as pb
from broker.wire.stream import MAX_HEARTBEAT, MAX_MESSAGE_BYTES, Stream


class End:
    def __init__(self, batch):
        self.inbox = asyncio.Queue()
        self.frames = asyncio.Queue()
        self.written = []
        self.peer = None
        self.stream = Stream(self, batch, MAX_HEARTBEAT)

    async def read(self):
        return await self.inbox.get()

    async def write(self, batch):
        self.written.append(batch)
        if self.peer:
            self.peer.inbox.put_nowait(batch)
        await asyncio.sleep(0)

    async def take(self, count):
        return [await self.frames.get() for _ in range(count)]

    async def run(self):
        return await self.stream.run(self.frames.put_nowait)


@contextlib.asynccontextmanager
async def running(*ends):
    async with asyncio.TaskGroup() as group:
        for end in ends:
            group.create_task(end.run())
        yield
        for end in ends:
            end.stream.cut("the test is over")


@contextlib.asynccontextmanager
async def joined(dialling, dialled, opening):
    near, far = End(dialling), End(dialled)
    near.peer, far.peer = far, near
    async with running(near, far):
        near.stream.send(opening)
        await far.take(1)
        yield near, far


def call(number, episode, size=0):
    return pb.Request(id=number, episode=episode, call=pb.Call(arguments=bytes(size)))


def output(number, size=0):
    return pb.Reply(id=number, output=pb.Output(text="x" * size))


async def test_a_request_passes_a_large_one_unless_they_are_of_one_episode():
    async with joined(pb.PlayRequest, pb.PlayResponse, pb.Request(hello=pb.Hello())) as (client, broker):
        large, behind, other = call(1, "a", MIB), call(2, "a"), call(3, "b")
        for frame in (large, behind, other):
            client.stream.send(frame)
        assert await broker.take(3) == [other, large, behind]


async def test_a_reply_passes_a_large_one_unless_they_are_of_one_episode():
    async with joined(pb.PlayRequest, pb.PlayResponse, pb.Request(hello=pb.Hello())) as (client, broker):
        for frame in (call(1, "a"), call(2, "a"), call(3, "b")):
            client.stream.send(frame)
        await broker.take(3)
        for frame in (output(1, MIB), output(2), output(3)):
            broker.stream.send(frame)
        assert [reply.id for reply in await client.take(3)] == [3, 1, 2]


async def test_a_dismissal_follows_every_command_and_a_finished_stream_delivers_them_all():
    async with joined(pb.WorkRequest, pb.WorkResponse, pb.Report(join=pb.Join())) as (worker, broker):
        large = pb.Command(slot=1, start=pb.Task(row=bytes(MIB)))
        behind, other = [pb.Command(slot=slot, close=pb.Signal()) for slot in (1, 2)]
        dismissal = pb.Command(dismiss="")
        for frame in (large, behind, other, dismissal):
            broker.stream.send(frame)
        broker.stream.finish()
        assert await worker.take(4) == [other, large, behind, dismissal]


async def test_ordinary_outputs_leave_whole_unless_a_large_one_is_leaving():
    async with joined(pb.WorkRequest, pb.WorkResponse, pb.Report(join=pb.Join())) as (worker, broker):
        for slot, size in enumerate([8000, MIB, 8000, 100], 1):
            broker.stream.send(pb.Command(slot=slot, start=pb.Task(row=bytes(size))))
        assert [command.slot for command in await worker.take(4)] == [1, 4, 3, 2]
        assert [command.slot for batch in broker.written for command in batch.frames] == [1, 4]


async def test_a_crowd_of_ordinary_frames_leaves_in_short_batches_until_the_link_has_shown_its_speed():
    async with joined(pb.PlayRequest, pb.PlayResponse, pb.Request(hello=pb.Hello())) as (client, broker):

        async def longest_batch():
            client.written.clear()
            for number in range(200):
                client.stream.send(call(number, str(number), 4000))
            await broker.take(200)
            return max(len(batch.frames) for batch in client.written)

        assert await longest_batch() == 16
        assert 200 in [await longest_batch() for _ in range(10)]


async def test_small_frames_leave_whole_in_one_batch():
    async with joined(pb.PlayRequest, pb.PlayResponse, pb.Request(hello=pb.Hello())) as (client, broker):
        for number in range(100):
            client.stream.send(call(number, str(number), 200))
        await broker.take(100)
        assert [len(batch.frames) for batch in client.written if batch.frames] == [1, 100]


async def test_a_peer_that_knows_no_pieces_is_sent_whole_frames_in_order():
    client, broker = End(pb.PlayRequest), End(pb.PlayResponse)
    client.peer = broker
    async with running(client):
        frames = [pb.Request(hello=pb.Hello()), call(1, "a", MIB), call(2, "b")]
        for frame in frames:
            client.stream.send(frame)
        client.inbox.put_nowait(pb.PlayResponse(frames=[pb.Reply()]))
        assert [frame for _ in frames for frame in (await broker.read()).frames] == frames


@pytest.mark.parametrize(
    ("tracks", "size"),
    [([0, 0], MAX_MESSAGE_BYTES // 2 + 1), ([0, 1, 2], MAX_MESSAGE_BYTES * 2 // 3 + 1), (range(17), 1)],
    ids=["one frame", "all frames", "tracks"],
)
async def test_unfinished_frames_past_a_limit_end_the_stream(tracks, size):
    broker = End(pb.PlayResponse)
    for track in tracks:
        broker.inbox.put_nowait(pb.PlayRequest(flow=pb.Flow(pieces=[pb.Piece(track=track, data=bytes(size))])))
    assert "past the limit" in (await broker.run()).reason


async def test_pieces_that_make_no_frame_end_the_stream():
    broker = End(pb.PlayResponse)
    broker.inbox.put_nowait(pb.PlayRequest(flow=pb.Flow(pieces=[pb.Piece(data=b"\xff", last=True)])))
    assert "Request" in (await broker.run()).reason
