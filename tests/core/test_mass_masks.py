"""Whatever masks one episode can mask a whole step of training at once, and other bundles play on."""

from collections import Counter

import pytest

from broker.episodes import Kind
from tests.core.model.world import ready_world

BATCH = 16_384
BUNDLES = ("main", "other")


def fail_deploys(world):
    for _ in range(40):
        world.settle(trouble=lambda worker: Kind.DEPLOY_FAILED if worker.bundle == "main" else None)
        world.pass_time(1)


def outlast_the_timeout(world):
    world.settle()
    world.pass_time(11)


def kill_the_worker(world):
    world.settle()
    world.kill_worker(world.workers[0])


@pytest.mark.parametrize(
    ("settings", "fault", "kinds"),
    [
        ({"capacity": 8}, fail_deploys, {Kind.DEPLOY_FAILED: BATCH}),
        ({"capacity": 8, "queue_timeout": 10}, outlast_the_timeout, {Kind.QUEUE_TIMEOUT: BATCH - 8, "": 8}),
        ({"capacity": BATCH, "idle_timeout": 10}, outlast_the_timeout, {Kind.EXPIRED: BATCH}),
        ({"capacity": BATCH}, kill_the_worker, {Kind.LOST: BATCH}),
    ],
    ids=["failing deploys", "queue timeout", "idle timeout", "lost worker"],
)
def test_a_whole_batch_is_masked_at_once(settings, fault, kinds):
    world = ready_world(bundles=BUNDLES, max_queue=BATCH, **settings)
    batch = [world.rollout(index=number % 4) for number in range(BATCH)]
    world.step(*batch, working=False)
    fault(world)

    neighbour = world.rollout([1, 2], bundle="other")
    world.play(neighbour, *batch)
    assert not neighbour.masked
    assert Counter(rollout.masked for rollout in batch) == kinds
    world.settle()
    assert (world.core.open_episodes, world.core.pool.held) == (0, 0)
