"""Runs of the real core in one process, and what `status` prints of them."""

import io

from rich.console import Console

from broker.episodes import Kind
from broker.monitor.terminal import draw
from broker.wire import broker_pb2 as pb
from tests.core.model.world import ready_world

NOON = 1_800_000_000.0
"""The Unix time at which a world's clock reads 0."""


def status_of(world):
    status = world.monitor.status(world.now)
    status.at = NOON + world.now
    return status


def bundle_of(world):
    return status_of(world).bundles[0]


def printed(world, chosen=""):
    console = Console(file=io.StringIO(), width=400)
    console.print(draw(status_of(world), console.width, chosen))
    return "\n".join(" ".join(line.split()) for line in console.file.getvalue().splitlines())


def wait(world, seconds, **how):
    """In ticks of a second."""
    for _ in range(seconds):
        world.pass_time(1)
        world.settle(**how)


def seeded(world, count, plan=(), **options):
    rollouts = [world.rollout(plan, **options) for _ in range(count)]
    world.step(*rollouts)
    return rollouts


def score(world, count, *, thinking=0, **options):
    rollouts = seeded(world, count, **options)
    wait(world, thinking)
    world.play(*rollouts)
    return rollouts


def mask(world, count, reason="KeyError: 'total'", *, thinking=0, **options):
    """Their verifier raises. The bundle must have a slot for each."""
    rollouts = seeded(world, count, **options)
    wait(world, thinking)
    world.step(*rollouts, working=False)
    for worker in world.workers:
        for slot in list(worker.busy):
            del worker.busy[slot]
            worker.report(pb.Report(slot=slot, failure=pb.Failure(kind=Kind.SCORING_FAILED, reason=reason)))
    world.settle()
    return rollouts


def many_bundles(count, failing):
    """Each has a slow model, and the verifier of one raises. Also returns that one's last rollout."""
    world = ready_world(bundles=[f"bundle-{number}" for number in range(count)])
    rollouts = [world.rollout(bundle=name) for name in world.tables if name != failing]
    world.step(*rollouts)
    wait(world, 2)
    world.play(*rollouts)
    return world, mask(world, 4, bundle=failing)[-1]
