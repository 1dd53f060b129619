"""A masked verdict has the same components as a scored one, each at zero."""

import pytest

from broker.episodes import Kind
from tests.core.model.world import ready_world

ZEROS = {"value": 0, "report": 0}
NO_SUCH_TASK = 99


@pytest.mark.parametrize(
    "named_by", [{"reward": "value=0.5,report=0.5"}, {"declared": ("value", "report")}], ids=["--reward", "catalog"]
)
@pytest.mark.parametrize("kind", [Kind.BAD_ROW, Kind.DEPLOY_FAILED, Kind.EXPIRED])
def test_names_that_are_known_from_the_start_are_in_the_first_mask(named_by, kind):
    world = ready_world(idle_timeout=10, outage_timeout=0, **named_by)
    rollout = world.rollout(index=NO_SUCH_TASK if kind == Kind.BAD_ROW else 0)
    world.step(rollout, trouble=lambda _: kind if kind == Kind.DEPLOY_FAILED else None)
    world.settle(trouble=lambda _: kind if kind == Kind.DEPLOY_FAILED else None)
    world.pass_time(11)
    world.play(rollout)
    assert (rollout.masked, dict(rollout.verdict.components)) == (kind, ZEROS)


def test_other_names_are_learnt_from_the_first_verdict():
    world = ready_world(components=("value",))
    before, scored, after = (world.rollout(index=index) for index in (NO_SUCH_TASK, 1, NO_SUCH_TASK))
    for rollout in (before, scored, after):
        world.play(rollout)
    assert [dict(rollout.verdict.components) for rollout in (before, scored, after)] == [
        {},
        {"value": 0.1},
        {"value": 0},
    ]


def test_a_reward_that_is_one_score_has_no_components():
    world = ready_world(reward="value")
    rollout = world.rollout(index=NO_SUCH_TASK)
    world.play(rollout)
    assert (rollout.masked, dict(rollout.verdict.components)) == (Kind.BAD_ROW, {})
