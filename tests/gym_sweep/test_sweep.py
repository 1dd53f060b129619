"""A few of Gym's servers through the whole sweep, and the comparison on plays that are made to differ."""

import copy
import re
import subprocess
import sys

import pytest

from tests.gym_sweep.comparison import differences, not_by_chance
from tests.gym_sweep.outcome import DIFFERS, EQUAL, NOT_STARTED, REFUSED, Outcome, passed
from tests.upstreams import ROOT

EXPECTED = {
    "example_session_state_mgmt": "equal",  # tools with state
    "single_step_tool_use_with_argument_comparison": "equal",  # verified with no seed
    "simpleqa": "equal",  # a judge, and metrics of its own
    "blackjack": "refused: it is driven through /reset and /step",
    "swe_rebench": "refused: its seed hands the agent a sandbox",
}


def test_servers_of_each_kind_give_what_they_give_directly_or_are_refused():
    run = subprocess.run([sys.executable, "-m", "tests.gym_sweep", *EXPECTED], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for name, outcome in EXPECTED.items():
        assert re.search(rf"(?m)^{name} +{outcome}", run.stdout), run.stdout
    assert len(re.findall(r"equal \(.* [1-9]\d* non-zero, [1-9]\d* key metrics\)", run.stdout)) == 3, run.stdout


@pytest.fixture
def direct():
    from tests.gym_sweep.agent import Manner, Played, Rollout  # imports Gym, which is slow

    rollout = Rollout(None, "", Manner(), {"answer": 4})
    rollout.calls = [{"tool": "add", "status": 200, "output": "4"}]
    rollout.verifies = [{"reward": 1.0, "seconds": 0.1}]
    return Played([rollout], {"key_metrics": {"mean/reward": 1.0}})


def changed(played, call=(), verify=(), metrics=(), failure=""):
    other = copy.deepcopy(played)
    other.rollouts[0].calls[0].update(call)
    other.rollouts[0].verifies[0].update(verify)
    other.rollouts[0].failure = failure
    other.metrics["key_metrics"].update(metrics)
    return other


@pytest.mark.parametrize(
    ("change", "place"),
    [
        ({"call": {"output": "5"}}, "output"),
        ({"call": {"status": 500}}, "status"),
        ({"verify": {"reward": 0.0}}, "reward"),
        ({"verify": {"answer": 4}}, "answer"),
        ({"verify": {"mask_sample": True}}, "mask_sample"),
        ({"metrics": {"mean/answer": 4}}, "mean/answer"),
        ({"failure": "/verify answered 422"}, "failure"),
    ],
    ids=str,
)
def test_any_change_is_a_difference(direct, change, place):
    assert [each.place[-1] for each in differences(direct, changed(direct, **change))] == [place]


def test_the_facades_own_fields_are_no_difference(direct):
    added = {"mask_sample": False, "instance_config": {"mask_sample": False}, "broker_version": "1"}
    assert differences(direct, changed(direct, verify=added)) == []


def test_a_rollout_that_fails_directly_must_be_masked(direct):
    failed = changed(direct, failure="/verify answered 500")
    assert differences(failed, changed(direct, verify={"mask_sample": True})) == []
    assert [each.other for each in differences(failed, direct)] == ["scored 1.0"]


def test_chance_explains_only_what_varies_between_direct_plays_and_never_a_mask(direct):
    found = differences(direct, changed(direct, verify={"seconds": 0.2, "reward": 0.0}))
    again = changed(direct, verify={"seconds": 0.3})
    assert [each.place[-1] for each in not_by_chance(found, direct, again)] == ["reward"]

    masked = changed(direct, verify={"mask_sample": True})
    assert len(not_by_chance(differences(direct, masked), direct, masked)) == 1


@pytest.mark.parametrize(
    ("kinds", "passes"),
    [([EQUAL, REFUSED, NOT_STARTED], True), ([EQUAL, DIFFERS], False), ([REFUSED, NOT_STARTED], False)],
)
def test_a_sweep_passes_if_something_was_compared_and_nothing_differs(kinds, passes):
    assert passed([Outcome("server", kind) for kind in kinds]) is passes
