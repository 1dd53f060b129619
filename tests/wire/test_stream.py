"""Two ends of a stream, joined in memory."""

import asyncio
import contextlib
import copy

import pytest

from broker.episodes import MIB
from broker.wire import broker_pb2 as pb
from broker.wire.stream import MAX_HEARTBEAT, MAX_MESSAGE_BYTES, PIECE_BYTES, Stream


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
            self.peer.inbox.put_nowait(copy.deepcopy(batch))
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


def call(number, size=0):
    return pb.Request(id=number, call=pb.Call(arguments=bytes(size)))


HELLO = pb.Request(hello=pb.Hello())


@pytest.mark.parametrize("size", [*range(PIECE_BYTES - 12, PIECE_BYTES - 7), 2 * PIECE_BYTES - 10, MIB])
async def test_frames_arrive_in_order_and_no_message_is_much_over_a_piece(size):
    async with joined(pb.PlayRequest, pb.PlayResponse, HELLO) as (client, broker):
        broker.stream.send(pb.Reply())
        frames = [call(1), call(2, size), call(3, size), *(call(number, 4000) for number in range(4, 100))]
        for frame in frames:
            client.stream.send(frame)
        assert await broker.take(len(frames)) == frames
        assert max(batch.ByteSize() for batch in client.written) < PIECE_BYTES + 1000


async def test_small_frames_leave_whole_in_one_batch():
    async with joined(pb.PlayRequest, pb.PlayResponse, HELLO) as (client, broker):
        for number in range(100):
            client.stream.send(call(number, 200))
        await broker.take(100)
        assert [len(batch.frames) for batch in client.written if batch.frames] == [1, 100]


async def test_a_finished_stream_delivers_all_that_was_sent():
    async with joined(pb.WorkRequest, pb.WorkResponse, pb.Report(join=pb.Join())) as (worker, broker):
        frames = [pb.Command(welcome=pb.Welcome()), pb.Command(start=pb.Task(row=bytes(MIB))), pb.Command(dismiss="")]
        for frame in frames:
            broker.stream.send(frame)
        broker.stream.finish()
        assert await worker.take(3) == frames


@pytest.mark.parametrize("first_batch", [{}, {"flow": {}}])
async def test_a_large_frame_waits_to_learn_whether_the_peer_takes_pieces(first_batch):
    client, broker = End(pb.PlayRequest), End(pb.PlayResponse)
    client.peer = broker
    async with running(client):
        for frame in (HELLO, call(1, MIB)):
            client.stream.send(frame)
        assert await broker.read() == pb.PlayRequest(frames=[HELLO], flow={})
        client.inbox.put_nowait(pb.PlayResponse(**first_batch))
        assert list((await broker.read()).frames) == ([] if "flow" in first_batch else [call(1, MIB)])


async def test_a_peer_that_speaks_and_never_reads_is_given_up():
    class Unread(End):
        async def read(self):
            await asyncio.sleep(0)
            return pb.PlayRequest()

        async def write(self, batch):
            await asyncio.Future()

    broker = Unread(pb.PlayResponse)
    broker.stream.set_heartbeat(0.001)
    assert "did not" in (await broker.run()).reason


async def test_a_peer_that_paces_itself_gets_its_receipts_and_may_mix_its_frames_pieces():
    client, broker = End(pb.PlayRequest), End(pb.PlayResponse)
    broker.peer = client
    first, second = (call(number, 100).SerializeToString() for number in (1, 2))
    pieces = [pb.Piece(track=1, data=first[:9]), pb.Piece(data=second, last=True)]
    pieces.append(pb.Piece(track=1, data=first[9:], last=True))
    async with running(broker):
        for mark, piece in enumerate(pieces, 1):
            broker.inbox.put_nowait(pb.PlayRequest(flow=pb.Flow(pieces=[piece], mark=mark)))
            assert (await client.read()).flow.receipt == mark
        assert await broker.take(2) == [call(2, 100), call(1, 100)]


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
