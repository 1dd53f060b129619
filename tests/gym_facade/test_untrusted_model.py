"""The model's tool name becomes the path, and its arguments the body."""

import pytest

from broker.episodes import Kind
from tests.counting import row
from tests.stack import Rollout, assert_masked, response

SEEN_BY_THE_MODEL = {"responses_create_params": row()["responses_create_params"], "response": response()}
TYPED_SEED = {"resources_session_id": "mine", "episode_id": {"rollout_id": "r", "attempt": 0}, "task_data": row(9)}


@pytest.mark.parametrize(
    ("path", "arguments"),
    [
        ("verify", SEEN_BY_THE_MODEL | {"split": "all", "index": 4, "task_id": "a guess"}),
        ("ng-rollout/x/verify", SEEN_BY_THE_MODEL),
        ("read/../verify?x=1", SEEN_BY_THE_MODEL),
        ("seed_session", row(9)),
        ("seed_session", TYPED_SEED),
    ],
)
async def test_a_call_that_lands_on_a_route_changes_and_reveals_nothing(served, session, path, arguments):
    rollout = await Rollout(session, served.facade, row(4)).seed()
    await rollout.call("increment")
    before = served.stack.events("start"), served.stack.events("score")
    assert "reward" not in await rollout.call(path, arguments)
    assert await rollout.call("increment") == "2"
    assert (served.stack.events("start"), served.stack.events("score")) == before
    assert (await rollout.verify(response("Done.", path)))["reward"] == 2.04


async def test_a_model_that_closes_its_episode_scores_zero_and_cannot_start_another(served, session):
    rollout = await Rollout(session, served.facade, row(4)).seed()
    await rollout.call("close_session")
    assert (await rollout.post("seed_session", row(4))).status == 409
    verdict = await rollout.verify(response("Done.", "close_session"))
    assert (verdict["reward"], verdict["mask_sample"]) == (0, False)


async def test_a_model_cannot_close_a_typed_episode(served, session):
    rollout = Rollout(session, served.facade, row(9) | {"responses_create_params": row()["responses_create_params"]})
    await rollout.post("seed_session", TYPED_SEED | {"resources_session_id": "the trainer's"})
    await rollout.call("close_session")
    await rollout.call("close_session", {"resources_session_id": "a guess", "episode_id": TYPED_SEED["episode_id"]})
    assert await rollout.call("increment") == "1"
    assert (await rollout.verify(response("Done.", "close_session")))["reward"] == 1.09


async def test_a_model_cannot_swap_a_masked_episode_for_a_new_one(served, session):
    rollout = await Rollout(session, served.facade).seed()
    await rollout.call("act", {"do": "raise"})
    assert (await rollout.post("seed_session", rollout.row)).status == 409
    assert_masked(await rollout.verify(), Kind.ENVIRONMENT_ERROR, "broke")


async def test_a_model_that_guesses_its_whole_row_gains_nothing(served, session):
    rollout = await Rollout(session, served.facade, row(4)).seed()
    output = await rollout.call("verify", rollout.row | {"response": response()})
    verdict = await rollout.verify({"output": [{"type": "function_call_output", "output": output}]})
    assert (verdict["reward"], verdict["mask_sample"]) == (0, False)


async def test_a_refused_attempt_or_a_similar_name_costs_nothing_when_verify_is_repeated(served, session):
    rollout = await Rollout(session, served.facade, row(4)).seed()
    transcript = response("Done.", "verify", "verify_plan")
    assert [(await rollout.verify(transcript))["reward"] for _ in range(2)] == [0.04, 0.04]
