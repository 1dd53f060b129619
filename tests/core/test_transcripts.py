"""Single cases of what ran against what a verify shows. `test_any_client.py` plays random ones."""

import pytest

from broker.episodes import Kind, WrittenCall
from broker.play.calls import CallLog
from broker.play.reconcile import disagreement
from broker.play.requests import Call, Verify
from broker.wire import broker_pb2 as pb
from tests.core.model.worker import reward_for
from tests.core.model.world import ready_world


def judged(ran, written, cookie=0):
    """For a client that keeps the seed's cookie, whose every call was answered "ok"."""
    log = CallLog({})
    for tool, arguments in ran:
        log.answer(log.add(Call("c", 0, False, tool, arguments, cookie, b""), 0), b"ok", "ok")
    transcript = [WrittenCall(*each) for each in written]
    failure = disagreement(log, Verify("c", 0, False, seen=0, calls_hash=0, transcript=transcript))
    return failure and failure.kind


ADD = ("add", b'{"n":1}')


@pytest.mark.parametrize(
    ("posted", "written"),
    [
        (b'{"a":1,"b":2}', b'{ "b": 2, "a": 1.0 }'),
        ('{"a":"é"}'.encode(), b'{"a": "\\u00e9"}'),
        (b'{"a":null,"b":null,"c":0}', b'{"a": NaN, "b": 1e999, "c": -0.0}'),
        (b'{"a":1e30}', b'{"a": 1%s}' % (b"0" * 30)),
        (b'{"a":2}', b'{"a": 1, "a": 2}'),
        (b"{}", b""),
        (b"", b"null"),
        (b"{oops", b"{oops"),
        (b"[" * 100_000, b"[ " * 100_000),
        (b"9" * 5000, b"9" * 5000),
    ],
    ids=range(10),
)
def test_arguments_match_however_a_client_wrote_them_again(posted, written):
    assert judged([("add", posted)], [("add", written, "ok")]) is None


@pytest.mark.parametrize(
    "more",
    [
        [(*ADD, None)],
        [(*ADD, "error: unknown tool")],
        [("add", b"{1", "That is not JSON.")],
        [("think", b"{}", "ok")],
        [("my_add", ADD[1], "Noted.")],
    ],
    ids=["cut off", "refused by the client", "not JSON", "the harness's own", "a like name"],
)
def test_an_entry_that_never_reached_the_episode_masks_nothing(more):
    assert judged([ADD], [(*ADD, "ok"), *more]) is None


@pytest.mark.parametrize(
    ("ran", "written", "kind"),
    [
        ([ADD], [("mcp__server__add", ADD[1], '[{"text": "ok"}]')], None),
        ([ADD], [(*ADD, None)], None),
        ([ADD, ("b_add", b"{}")], [("s_b_add", b"{}", "ok"), ("s_add", ADD[1], "ok")], None),
        ([ADD], [], Kind.STALE_COOKIE),
        ([ADD], [("add", b'{"n":2}', "ok")], Kind.STALE_COOKIE),
        ([ADD], [("readd", ADD[1], "ok")], Kind.STALE_COOKIE),
        ([ADD, ADD], [(*ADD, "ok")], Kind.UNCERTAIN_CALL),
        ([ADD, ADD], [(*ADD, "ok"), (*ADD, "The episode has ended.")], Kind.UNCERTAIN_CALL),
        ([ADD], [(*ADD, "ok")] * 2, Kind.UNCERTAIN_CALL),
    ],
)
def test_each_action_must_be_shown_as_often_as_it_ran(ran, written, kind):
    assert judged(ran, written) == kind


def test_mcp_calls_are_compared_only_with_a_transcript_that_shows_such_calls():
    assert judged([ADD, ADD], [("bash", b"{}", "ok")], cookie=None) is None
    assert judged([ADD, ADD], [("mcp__s__add", ADD[1], "ok")], cookie=None) == Kind.UNCERTAIN_CALL


def played(world, amounts):
    rollout = world.rollout(amounts)
    for _ in range(1 + len(amounts)):
        world.step(rollout)
    return rollout


@pytest.mark.parametrize("checkpoint", [0, 1], ids=["the seed's", "the first call's"])
@pytest.mark.parametrize("then", [[], [3], [3, 4]], ids=["verify", "one call", "two calls"])
@pytest.mark.parametrize("meanwhile", ["nothing", "restart", "verify"])
def test_a_restored_rollout_that_goes_another_way_is_masked(checkpoint, then, meanwhile):
    world = ready_world()
    rollout = played(world, [1, 5])
    if meanwhile == "restart":
        world.restart_broker()
    elif meanwhile == "verify":
        world.play(rollout)
    rollout.restore(rollout.checkpoints[checkpoint], then)
    world.play(rollout)
    assert rollout.masked == Kind.STALE_COOKIE


def test_a_restored_rollout_that_goes_the_same_way_again_is_scored():
    world = ready_world()
    rollout = played(world, [1, 5, 2])
    outputs = rollout.outputs
    rollout.restore(rollout.checkpoints[1], [5, 2, 7])
    world.play(rollout)
    assert (rollout.masked, rollout.outputs[:3], world.deploys) == ("", outputs, 1)


@pytest.mark.parametrize(
    ("checkpoint", "then", "kind", "deploys"),
    [(2, [], "", 2), (1, [3], Kind.DIVERGED, 2), (0, [], Kind.STALE_COOKIE, 1)],
    ids=["true outputs", "an output of the later state", "no calls"],
)
def test_with_replay_a_restored_rollout_is_rebuilt_from_its_transcript(checkpoint, then, kind, deploys):
    world = ready_world(replay=True)
    rollout = played(world, [1, 5, 2])
    rollout.restore(rollout.checkpoints[checkpoint], then)
    world.play(rollout)
    assert (rollout.masked, world.deploys, world.core.pool.held) == (kind, deploys, 0)


@pytest.mark.parametrize("fault", ["restart", "kill"])
def test_a_rebuild_survives_a_fault_at_any_moment(fault):
    for moment in range(40):
        world = ready_world(replay=True)
        rollout = played(world, [1, 5, 2, 7])
        rollout.restore(rollout.checkpoints[3], [])
        for _ in range(moment):
            moves = world.moves() or [rollout.step] * (not rollout.verdict)
            for move in moves[:1]:
                move()
        if fault == "restart":
            world.restart_broker()
        else:
            world.kill_worker(world.workers[0])
            world.add_worker()
        world.settle()
        world.play(rollout)
        assert rollout.verdict.reward == reward_for(0, [1, 5, 2]), moment


def test_two_calls_with_one_key_are_not_scored_as_one():
    world = ready_world()
    rollout = played(world, [])
    replies = []
    for seen in (0, 1):
        call = pb.Call(tool="add", arguments=b"1", seen=seen, key=b"the same")
        rollout.facade.ask(pb.Request(episode=rollout.id, call=call), replies.append)
        world.settle()
    rollout.restore((1, (1, 1), [reply.output.text for reply in replies]), [])
    world.play(rollout)
    assert rollout.masked == Kind.UNCERTAIN_CALL
