"""A window over a simulated link, with always more to send."""

from collections import deque

import pytest

from broker.wire import broker_pb2 as pb
from broker.wire.window import Window

SECONDS = 40


def simulate(rate, round_trip, *, peers_queue=0, peers_clock=lambda now: now + 1000):
    """The share of the link that was used, and the longest wait behind earlier bytes, in the second half."""
    window = Window()
    receipts = deque()
    now = free_at = carried = longest_wait = 0

    def mark(way_back):
        arrival = free_at + round_trip / 2
        receipt = pb.Flow(receipt=window.mark(now, is_pressed=True), arrived_at=peers_clock(arrival))
        receipts.append((arrival + way_back, receipt))

    mark(round_trip / 2)
    while now < SECONDS:
        while window.is_open:
            size = window.batch_bytes(now)
            free_at = max(free_at, now) + size / rate
            if window.sent(size, now):
                mark(round_trip / 2 + peers_queue)
            if now > SECONDS / 2:
                carried += size
                longest_wait = max(longest_wait, free_at - now)
        now, receipt = receipts.popleft()
        window.received(receipt, now)
    return carried / rate / (SECONDS / 2), longest_wait


@pytest.mark.parametrize("rate", [30e3, 1e6, 8e6])
@pytest.mark.parametrize("round_trip", [0.001, 0.05, 0.3])
@pytest.mark.parametrize("peers_queue", [0, 0.3])
def test_the_link_is_kept_busy_and_a_small_frame_waits_under_a_second(rate, round_trip, peers_queue):
    used, longest_wait = simulate(rate, round_trip, peers_queue=peers_queue)
    assert used > 0.9
    assert longest_wait < 1


@pytest.mark.parametrize("pace", [0.999, 1.05])
def test_clocks_that_drift_apart_change_nothing(pace):
    used, longest_wait = simulate(1e6, 0.05, peers_clock=lambda now: now * pace)
    assert used > 0.9
    assert longest_wait < 1
