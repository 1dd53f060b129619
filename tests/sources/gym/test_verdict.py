import numpy as np
import orjson
import pytest

from broker.episodes import Failure, Kind
from broker.sources.gym.verdict import read_verdict

REQUEST = {"response": {"generation_token_ids": [1, 2, 3]}, "answer": "4"}


def verdict_of(**fields):
    return read_verdict(orjson.dumps(REQUEST), orjson.dumps(REQUEST | fields))


def test_only_new_and_changed_fields_travel_back():
    verdict = verdict_of(reward=1, answer="four", note=None)
    assert (verdict.reward, orjson.loads(verdict.extra)) == (1, {"answer": "four", "note": None})


def test_components_that_do_not_add_up_stay_as_the_server_sent_them():
    parts = {"a": 1, "b": 0.5}
    assert verdict_of(reward=1.5, reward_components=parts).components == parts
    verdict = verdict_of(reward=0.75, reward_components=parts)
    assert (verdict.components, orjson.loads(verdict.extra)) == ({}, {"reward_components": parts})


def test_components_that_the_server_summed_in_float32_add_up_to_its_reward():
    parts = np.array([0.1, 0.2, 0.4], dtype="float32")
    verdict = verdict_of(reward=parts.sum().item(), reward_components=dict(zip("abc", parts.tolist(), strict=True)))
    assert verdict.reward == parts.sum().item()
    assert sum(verdict.components.values()) == pytest.approx(verdict.reward, abs=1e-12)


@pytest.mark.parametrize("mask", [{"mask_sample": True}, {"instance_config": {"mask_sample": True}}])
def test_a_mask_keeps_the_servers_kind_and_reason_and_loses_its_reward(mask):
    verdict = verdict_of(
        reward=1, reward_components={"a": 1}, failure_kind="judge_failed", failure_reason="429", **mask
    )
    assert (verdict.reward, verdict.components, verdict.failure) == (0, {}, Failure("judge_failed", "429"))
    assert "reward_components" not in orjson.loads(verdict.extra)


def test_a_judge_that_gave_no_verdict_stays_unmasked_if_the_server_said_so():
    said = {"mask_sample": False, "failure_kind": "judge_unparseable", "failure_reason": "no verdict"}
    verdict = verdict_of(reward=0, **said)
    assert (verdict.failure, orjson.loads(verdict.extra)) == (None, said)


@pytest.mark.parametrize(
    "reply", [b"{}", b'{"reward": null}', b'{"reward": NaN}', b'{"reward": "1"}', b"[]", b"<html>"]
)
def test_a_reply_with_no_usable_reward_is_masked(reply):
    assert read_verdict(b"{}", reply).failure.kind == Kind.SCORING_FAILED


def test_a_failure_class_masks_unless_the_row_brought_it():
    assert verdict_of(reward=0, _ng_failure_class="reference_missing").failure.kind == "reference_missing"
    once_a_result = REQUEST | {"_ng_failure_class": "judge_failed"}
    assert read_verdict(orjson.dumps(once_a_result), orjson.dumps(once_a_result | {"reward": 1})).failure is None


def test_fields_that_the_server_left_out_are_named():
    assert read_verdict(orjson.dumps(REQUEST), b'{"reward": 1, "response": {}}').omitted == ("answer",)
