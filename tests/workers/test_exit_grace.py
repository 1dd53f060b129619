"""When a launcher ends a worker that the broker has let go."""

import pytest

from broker.episodes import Health
from broker.launchers.launched_workers import EXIT_GRACE, ExitGrace


def test_the_grace_runs_from_when_the_worker_is_first_seen_gone():
    grace = ExitGrace()
    assert not grace.has_run_out(Health.READY, 0)
    assert not grace.has_run_out(Health.GONE, 100)
    assert not grace.has_run_out(Health.GONE, 100 + EXIT_GRACE)
    assert grace.has_run_out(Health.GONE, 101 + EXIT_GRACE)


@pytest.mark.parametrize("back", [health for health in Health if health is not Health.GONE])
def test_a_worker_that_came_back_has_its_whole_grace_again(back):
    grace = ExitGrace()
    assert not grace.has_run_out(Health.GONE, 0)
    assert not grace.has_run_out(back, 100)
    assert not grace.has_run_out(Health.GONE, 200)
    assert grace.has_run_out(Health.GONE, 201 + EXIT_GRACE)
