import math

import pytest

from broker.episodes import BrokerError, Kind, Verdict
from broker.sources.reward import Reward


def test_the_only_score_is_the_reward_and_zero_is_a_score():
    assert Reward.parse("").verdict({"a": 0}) == Verdict(0.0, scores={"a": 0.0})


def test_a_named_step_is_the_reward_whatever_the_others_scored():
    verdict = Reward.parse("b").verdict({"a": 1, "b": 0.25, "c": math.nan})
    assert verdict == Verdict(0.25, scores={"a": 1, "b": 0.25})


def test_the_components_of_a_weighted_sum_add_up_to_it():
    verdict = Reward.parse(" a = 0.7, b=-0.3 ").verdict({"a": 0.1, "b": 1 / 3, "c": 1})
    assert verdict.components == {"a": 0.7 * 0.1, "b": -0.3 * (1 / 3)}
    assert verdict.reward == sum(verdict.components.values())
    assert set(verdict.scores) == {"a", "b", "c"}


@pytest.mark.parametrize("text", ["", "a", "a=2"])
@pytest.mark.parametrize("score", [math.nan, math.inf, None, "1", 10**400])
def test_a_needed_score_that_is_no_finite_number_is_masked(text, score):
    verdict = Reward.parse(text).verdict({"a": score})
    assert (verdict.reward, verdict.failure.kind) == (0, Kind.SCORING_FAILED)


@pytest.mark.parametrize(
    ("text", "scores"), [("", {}), ("", {"a": 1, "b": 1}), ("a=1,c=1", {"a": 1}), ("a=1e308", {"a": 10})]
)
def test_scores_that_make_no_reward_are_masked_and_kept(text, scores):
    verdict = Reward.parse(text).verdict(scores)
    assert (verdict.reward, verdict.scores, verdict.failure.kind) == (0, scores, Kind.SCORING_FAILED)


@pytest.mark.parametrize("text", ["a,b", "a=", "=1", "a=x", "a=nan", "a=inf", "a=1,a=2", "a=1,"])
def test_a_malformed_reward_is_refused_with_an_example(text):
    with pytest.raises(BrokerError, match=r"a=0\.7,b=0\.3"):
        Reward.parse(text)


@pytest.mark.parametrize("text", ["", "c", "a=1,c=1"])
def test_a_reward_that_does_not_fit_the_steps_lists_the_choices(text):
    with pytest.raises(BrokerError, match="'a', 'b'"):
        Reward.parse(text).check(["a", "b"])
