"""Which workers the broker dismisses as it shuts down. It waits for each one that it launched to end."""

import pytest

from broker.episodes import Health
from tests.core.model.world import WORKER_TIMEOUT, World

CLAIMS = {
    "launched": lambda workers, name: workers.expect(name, WORKER_TIMEOUT),
    "taken over": lambda workers, name: workers.adopt(name),
}


@pytest.mark.parametrize("given_up", [False, True])
@pytest.mark.parametrize("origin", CLAIMS)
def test_its_own_worker_is_dismissed_and_a_hand_started_one_is_left(origin, given_up):
    world = World()
    workers = world.core.workers["main"]
    own = world.add_worker()
    hand_started = world.add_worker()
    CLAIMS[origin](workers, own.name)
    world.settle()
    if given_up:
        for wire in list(world.wires):
            world.event(world.core.worker_left, wire)
            world.disconnect(wire.peer)
        world.pass_time(WORKER_TIMEOUT)
        assert not workers.members
        world.settle()
    assert workers.health(own.name) is Health.READY

    world.event(world.core.close)
    world.settle()
    assert workers.health(own.name) is Health.GONE
    assert world.workers == [hand_started]
