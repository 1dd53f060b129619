"""A request for a Gym server's own statistics gets one answer, whatever becomes of the workers."""

import pytest

from broker.episodes import Kind
from broker.wire import broker_pb2 as pb
from tests.core.model.world import ready_world

GYM_SERVER = "gym+http://server:8000"


def ask(world, *, whole=True, bundle=""):
    """Returns the list that its replies arrive in."""
    replies = []
    world.facades[0].ask(pb.Request(aggregate=pb.Aggregate(bundle=bundle, request=b"{}"), whole=whole), replies.append)
    world.settle()
    return replies


def answer(world, worker):
    for command in worker.aggregates:
        worker.report(pb.Report(slot=command.slot, output=pb.Output(text=f"of {command.aggregate.decode()}")))
    world.settle()


def test_it_takes_no_slot_and_counts_as_no_episode():
    world = ready_world(source=GYM_SERVER, capacity=1)
    world.step(world.rollout(), world.rollout())
    before = world.monitor.status(0).bundles[0].usage
    replies = ask(world)
    answer(world, world.workers[0])
    assert [reply.output.text for reply in replies] == ["of {}"]
    assert world.monitor.status(0).bundles[0].usage == before


@pytest.mark.parametrize(("settings", "bundle"), [({}, ""), ({"source": GYM_SERVER}, "absent")])
def test_without_a_gym_server_there_are_none_and_the_request_need_not_be_sent(settings, bundle):
    [reply] = ask(ready_world(**settings), whole=False, bundle=bundle)
    assert reply.HasField("done")


@pytest.mark.parametrize("fault", ["worker killed", "worker's stream cut", "client's stream cut", "broker restarted"])
def test_it_is_asked_again_after_a_fault(fault):
    world = ready_world(source=GYM_SERVER)
    replies = ask(world)
    world.workers[0].aggregates.clear()
    match fault:
        case "worker killed":
            world.kill_worker(world.workers[0])
            world.add_worker()
        case "worker's stream cut":
            world.disconnect(world.workers[0])
        case "client's stream cut":
            world.disconnect(world.facades[0])
        case "broker restarted":
            world.restart_broker()
    world.settle()
    world.pass_time(1)
    world.settle()
    assert len(world.workers[0].aggregates) == 1
    answer(world, world.workers[0])
    assert [reply.output.text for reply in replies] == ["of {}"]


@pytest.mark.parametrize(("workers", "cause"), [(0, "no worker was there"), (1, "the server did not answer")])
def test_it_ends_at_the_call_timeout(workers, cause):
    world = ready_world(source=GYM_SERVER, workers=workers, call_timeout=10)
    replies = ask(world)
    world.pass_time(10)
    world.settle()
    [reply] = replies
    assert (reply.failure.kind, reply.failure.reason) == (Kind.CALL_TIMEOUT, f"{cause} within call-timeout (10 s).")
