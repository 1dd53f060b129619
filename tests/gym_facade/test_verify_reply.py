"""The fields of a verify reply."""

import json

import orjson
import pytest
from nemo_gym.rollout_collection import _episode_record
from nemo_gym.single_agent_turn_types import SingleAgentTurnResult

from broker.episodes import Failure, Kind, Verdict
from broker.wire import codec
from gym_facade.bodies import read_object
from gym_facade.replies import MAX_NAMES, RewardNames
from gym_facade.verify_reply import Echo
from tests.counting import row
from tests.stack import response

REQUEST = row() | {"response": response()}
FAILURE = Failure(Kind.LOST, "the worker died.")


def reply_to(verdict, request=REQUEST, *, typed=False, absent_scores=()):
    body = Echo(read_object(orjson.dumps(request)), typed=typed).with_verdict(verdict, "e", absent_scores)
    reply = orjson.loads(body)
    assert len(body) == len(orjson.dumps(reply)), "a field is there twice"
    return reply


def test_each_score_is_a_top_level_number_and_stays_under_scores():
    scores = {"value": 0.5, "report": 1.0}
    reply = reply_to(Verdict(0.5, scores=scores))
    assert (reply["value"], reply["report"], reply["scores"]) == (0.5, 1.0, scores)


@pytest.mark.parametrize("fields", [{}, {"reward": 0}, {"instance_config": {}}, {"judge": "the row's"}])
def test_a_rows_integer_past_64_bits_is_echoed_whole(fields):
    body = read_object(json.dumps(REQUEST | fields | {"answer": 2**100 + 1}).encode())
    reply = Echo(body, typed=False).with_verdict(Verdict(1.0, extra=b'{"judge": 1}'), "e")
    assert json.loads(reply)["answer"] == 2**100 + 1


CLASHES = ["index", "note", "scores", "instance_config", "error", "agent_ref", "_ng_failure_class", "ng_perf", ""]


@pytest.mark.parametrize("failure", [None, FAILURE])
def test_a_score_never_takes_the_place_of_another_field(failure):
    request = REQUEST | {"note": "the row's"}
    scores = dict.fromkeys([*CLASHES, "judge", *SingleAgentTurnResult.model_fields], 7.0)
    extra = b'{"judge": "the server\'s"}'
    plain = reply_to(Verdict(failure=failure, extra=extra), request)
    reply = reply_to(Verdict(scores=scores, failure=failure, extra=extra), request)
    assert reply == plain | {"scores": scores} | {f"scores/{name}": 7.0 for name in scores}


def test_a_score_whose_other_name_is_taken_too_is_only_under_scores():
    scores = {"reward": 1.0, "scores/reward": 2.0, "index": 3.0}
    reply = reply_to(Verdict(scores=scores), REQUEST | {"scores/index": "the row's"})
    assert (reply["scores/reward"], reply["scores/index"], reply["scores"]) == (2.0, "the row's", scores)


def test_a_score_that_a_masked_episode_lacks_is_named_and_is_no_number():
    reply = reply_to(Verdict(scores={"value": 0.5}, failure=FAILURE), absent_scores=["value", "report"])
    assert (reply["value"], reply["report"], reply["scores"]) == (0.5, None, {"value": 0.5})


def test_a_masked_replys_components_are_zero_whatever_its_source_said():
    verdict = Verdict(components={"a": 1.0}, failure=FAILURE, extra=b'{"reward_components": {"b": 1}}')
    assert reply_to(verdict)["reward_components"] == {"a": 0}


def test_gyms_collector_accepts_a_masked_result_of_the_typed_flow():
    assert _episode_record({"result": reply_to(Verdict(failure=FAILURE), typed=True)})["mask_sample"]
    with pytest.raises(ValueError, match="_ng_failure_class"):
        _episode_record({"result": reply_to(Verdict(failure=FAILURE), typed=False)})


def test_a_masked_result_that_is_played_again_as_a_row_is_no_failure_once_scored():
    assert reply_to(Verdict(1.0), reply_to(Verdict(failure=FAILURE))) == reply_to(Verdict(1.0))


def test_the_brokers_component_names_outrank_those_remembered():
    names = RewardNames()
    names.learn_from_verdict(Verdict(1.0, {"old": 1.0}))
    names.learn_from_seed([])
    assert names.with_zeros(Verdict()).components == {"old": 0}
    assert names.with_zeros(Verdict(components={"named": 0.0})).components == {"named": 0}
    names.learn_from_seed(["new"])
    assert names.with_zeros(Verdict()).components == {"new": 0}


def test_a_source_that_invents_names_does_not_grow_the_facade():
    names = RewardNames()
    for name in ["x" * 100_000, *map(str, range(16_384))]:
        names.learn_from_verdict(Verdict(1.0, {name: 1.0}, {name: 1.0}))
    assert list(names.scores) == list(names.with_zeros(Verdict()).components) == list(map(str, range(MAX_NAMES)))


@pytest.mark.parametrize("failure", [None, FAILURE])
def test_a_reply_names_the_brokers_version_whatever_the_row_or_the_source_said(failure):
    sent = Verdict(failure=failure, extra=b'{"broker_version": "the source\'s"}', version="v2")
    verdict = codec.decode_verdict(codec.encode_verdict(sent))
    assert reply_to(verdict, REQUEST | {"broker_version": "v1"})["broker_version"] == "v2"
