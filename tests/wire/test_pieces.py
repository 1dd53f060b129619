from hypothesis import given, settings
from hypothesis import strategies as st

from broker.wire import broker_pb2 as pb
from broker.wire.lanes import EVERY_LANE
from broker.wire.pieces import Assembly, Backlog

LARGEST = 5000
adds = st.tuples(st.sampled_from([EVERY_LANE, "a", "b", "c"]), st.integers(1, 20) | st.integers(1, LARGEST))


def carry(backlog, assembly, limit):
    flow = pb.Flow()
    assert backlog.fill(flow, limit) == sum(len(piece.data) for piece in flow.pieces) <= limit
    return assembly.add(flow.pieces)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(adds | st.integers(1, 2000), max_size=40))
def test_every_frame_arrives_once_and_passes_none_of_its_lane(history):
    backlog, assembly = Backlog(), Assembly(LARGEST)
    sent, arrived = [], []
    for event in history:
        if isinstance(event, int):
            arrived += carry(backlog, assembly, event)
        else:
            lane, size = event
            sent.append((lane, bytes([len(sent)]) * size))
            backlog.add(*sent[-1])
    while backlog.lanes:
        arrived += carry(backlog, assembly, 1000)

    assert sorted(arrived) == [data for _, data in sent]
    for place, data in enumerate(arrived):
        lane = sent[data[0]][0]
        passed = {sent[later[0]][0] for later in arrived[place:] if later[0] < data[0]}
        assert not passed or (lane is not EVERY_LANE and not passed & {lane, EVERY_LANE})


def test_a_steady_run_of_smaller_frames_does_not_starve_a_large_one():
    backlog, assembly = Backlog(), Assembly(LARGEST)
    backlog.add("large", bytes(LARGEST))
    arrived = []
    for lane in range(2 * LARGEST // 100):
        backlog.add(lane, bytes(100))
        arrived += carry(backlog, assembly, 100)
    assert bytes(LARGEST) in arrived
