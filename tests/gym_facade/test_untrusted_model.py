"""The model's tool name becomes the path, and its arguments the body. It gains nothing by naming one of our routes."""

import asyncio
import json
import os
import signal

import pytest

from broker.episodes import Catalog, Kind
from tests.counting import Counting, row
from tests.stack import Rollout, assert_masked, response, until, until_usage, workers

PROMPT = {"responses_create_params": row()["responses_create_params"]}
SEEN_BY_THE_MODEL = PROMPT | {"response": response()}
TYPED_SEED = {"resources_session_id": "mine", "episode_id": {"rollout_id": "r", "attempt": 0}, "task_data": row(9)}
CLOSES = ["close_session", "close_session\t", "\nclose_session", "x/../close_session", "ng-rollout/x/close_session#"]
LOSING = {"do": "verdict", "verdict": {"reward": -1, "components": {"penalty": -1}}}


class WholeRows(Counting):
    async def open(self):
        await super().open()
        return Catalog(whole_rows=True)


def earned(verdict):
    assert not verdict["mask_sample"], verdict["failure_reason"]
    return verdict["reward"]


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
    model = await Rollout(session, served.facade, row(4)).seed()
    await model.call("increment")
    before = served.stack.events("start"), served.stack.events("score")
    assert "reward" not in await model.call(path, arguments)
    assert await model.call("increment") == "2"
    assert (served.stack.events("start"), served.stack.events("score")) == before
    assert earned(await model.verify()) == 2.04


@pytest.mark.parametrize("adopts", [True, False])
@pytest.mark.parametrize("name", CLOSES)
async def test_a_model_that_closes_its_episode_keeps_what_it_had_earned_and_no_more(served, session, name, adopts):
    model = await Rollout(session, served.facade, row(4), adopts=adopts).seed()
    await model.call("increment")
    assert await model.call(name) == "{}"
    assert await model.call("increment") == "The episode has ended."
    assert (await model.post("seed_session", row(4))).status == 409
    assert earned(await model.verify()) == 1.04


@pytest.mark.parametrize("calls", [0, 2])
async def test_a_close_that_was_the_trainers_still_masks(served, session, calls):
    model = await Rollout(session, served.facade).seed()
    for _ in range(calls):
        await model.call("increment")
    await model.post("close_session")
    assert_masked(await model.verify(), Kind.CLOSED, "closed")


async def test_a_close_does_not_lift_a_negative_reward(served, session):
    model = await Rollout(session, served.facade).seed()
    await model.call("act", LOSING)
    await model.call("close_session")
    assert earned(await model.verify()) == -1


async def test_a_close_before_any_call_frees_the_slot_and_earns_what_no_call_earns(served, session):
    model = await Rollout(session, served.facade, row(4)).seed()
    await model.call("close_session")
    await until_usage(served.broker, held_slots=0)
    await model.call("increment")
    assert [earned(await model.verify()) for _ in range(2)] == [0.04, 0.04]
    await until_usage(served.broker, held_slots=0)


async def test_a_close_beside_a_running_call_waits_for_it(served, session):
    model = await Rollout(session, served.facade).seed()
    waiting = len(served.stack.events("waiting"))
    served.stack.switch("hold-call")
    call = asyncio.create_task(model.call("increment", {"while": "hold-call"}))
    await until(lambda: len(served.stack.events("waiting")) > waiting)
    close = asyncio.create_task(model.call("close_session"))
    await Rollout(session, served.facade).count_to(1)  # by which time the close has reached the broker
    served.stack.switch("hold-call", on=False)
    assert [await call, await close] == ["1", "{}"]
    assert earned(await model.verify()) == 1


async def test_a_close_does_not_turn_a_lost_worker_into_a_zero(stack, session):
    broker = await stack.broker()
    model = await Rollout(session, await stack.facade(broker)).seed()
    await model.call("increment")
    [worker] = await workers(broker)
    os.kill(worker["pid"], signal.SIGKILL)
    await model.call("increment")
    await model.call("close_session")
    assert_masked(await model.verify(), Kind.LOST, "was lost")


async def test_a_model_cannot_close_a_typed_episode(served, session):
    model = Rollout(session, served.facade, row(9))
    await model.post("seed_session", TYPED_SEED | {"resources_session_id": "the trainer's"})
    await model.call("close_session")
    await model.call("close_session", {"resources_session_id": "a guess", "episode_id": TYPED_SEED["episode_id"]})
    assert await model.call("increment") == "1"
    assert earned(await model.verify()) == 1.09


async def test_a_model_cannot_swap_a_masked_episode_for_a_new_one(served, session):
    model = await Rollout(session, served.facade).seed()
    await model.call("act", {"do": "raise"})
    assert (await model.post("seed_session", model.row)).status == 409
    assert_masked(await model.verify(), Kind.ENVIRONMENT_ERROR, "broke")


async def test_a_row_with_only_a_prompt_shows_no_reward_and_gives_no_second_episode(stack, session):
    facade = await stack.facade(await stack.broker(source="python:tests.gym_facade.test_untrusted_model:WholeRows"))
    for last_move, reward in (({}, 0), (LOSING, -1)):
        model = await Rollout(session, facade, PROMPT).seed()
        assert "reward" not in await model.call("verify", {"responses_create_params": {}, "response": {}})
        assert "no tool named" in await model.call("seed_session", PROMPT)
        assert await model.call("increment") == "1"
        await model.call("act", last_move)
        assert earned(await model.verify()) == reward
    assert len(stack.events("start")) == 2

    params = PROMPT["responses_create_params"]
    honest = await Rollout(session, facade, {"responses_create_params": params | {"input": "Count."}}).seed()
    await honest.call("increment")
    await honest.call("close_session")  # its verifier may read the transcript, so the episode stays open
    await honest.call("increment")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [{"text": "Count."}]}]
    honest.row = {"responses_create_params": params | {"input": messages}}
    assert earned(await honest.verify()) == 2


@pytest.mark.parametrize("adopts", [True, False])
async def test_a_model_that_guesses_its_whole_row_forfeits(served, session, adopts):
    model = await Rollout(session, served.facade, row(4), adopts=adopts).seed()
    await model.call("verify", model.row | {"response": response()})
    assert earned(await model.verify()) == 0


@pytest.mark.parametrize("next_row", [row(4), row(9), {"split": "no such"}], ids=["same", "other", "bad"])
@pytest.mark.parametrize(("first_move", "reward"), [({}, 0), (LOSING, -1)], ids=["ahead", "behind"])
async def test_episodes_after_a_guessed_verify_count_for_nothing(served, session, next_row, first_move, reward):
    model = await Rollout(session, served.facade, row(4)).seed()
    await model.call("act", first_move)
    seeded = model.row
    for _ in range(3):
        await model.call("verify", seeded | SEEN_BY_THE_MODEL)
        await model.call("seed_session", seeded := next_row)
        await model.call("increment")
    verdict = await model.verify()
    assert (earned(verdict), sum(verdict.get("reward_components", {}).values())) == (reward, reward)
    await until_usage(served.broker, held_slots=0)


async def test_names_and_outputs_that_only_look_like_ours_cost_nothing(served, session):
    other = await Rollout(session, served.facade).count_to(1)
    model = await Rollout(session, served.facade, row(4)).seed()
    await model.call("verify")
    await model.call("verify_plan")
    await model.call("act", {"do": "echo", "text": json.dumps(other)})
    assert [earned(await model.verify()) for _ in range(2)] == [0.04, 0.04]


@pytest.mark.parametrize("before", [0, 1])
async def test_two_identical_calls_in_parallel_both_count(served, session, before):
    model = await Rollout(session, served.facade).seed()
    for _ in range(before):
        await model.call("increment")
    served.stack.switch("hold-call")
    twins = asyncio.gather(*(model.call("increment", {"while": "hold-call"}) for _ in range(2)))
    await Rollout(session, served.facade).count_to(1)  # by which time both have reached the broker
    served.stack.switch("hold-call", on=False)
    assert sorted(map(int, await twins)) == [before + 1, before + 2]
    await model.call("increment")
    await model.call("close_session")
    assert earned(await model.verify()) == before + 3
