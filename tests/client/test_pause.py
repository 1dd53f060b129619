"""How long a client lets requests gather between two batches."""

import pytest

from broker.client.link import pause_after


def steady_pause(requests_a_second):
    """Each batch holds what came during the last pause. The first is a burst."""
    frames = 10_000
    for _ in range(100):
        pause = pause_after(frames)
        frames = int(requests_a_second * pause)
    return pause


@pytest.mark.parametrize(("requests_a_second", "seconds"), [(500, 0), (1_000, 0.006), (1_900, 0.006), (2_100, 0.020)])
def test_after_a_burst_the_pause_settles_by_the_load(requests_a_second, seconds):
    assert steady_pause(requests_a_second) == seconds
