import asyncio
import random

import orjson
import pytest

from broker.episodes import Kind
from gym_facade.aggregate import headline
from tests.counting import reward_for, row
from tests.stack import Rollout, assert_masked, response, until, until_usage


async def test_a_rollout_is_scored_once_and_a_repeated_verify_answers_the_same(served, session):
    rollout = await Rollout(session, served.facade, row(5)).seed()
    assert [await rollout.call("increment") for _ in range(3)] == ["1", "2", "3"]
    verdict = await rollout.verify(rollout.transcript("All counted."))
    assert (verdict["reward"], verdict["mask_sample"], verdict["failure_kind"]) == (reward_for(5, 3), False, None)
    assert await rollout.verify(rollout.transcript("All counted.")) == verdict
    assert await rollout.call("increment") == "The episode has ended."
    assert [words[2:] for words in served.stack.events("score")][-1] == ["All", "counted."]


async def test_a_seed_returns_while_the_deploy_goes_on(served, session):
    served.stack.switch("hold-deploy")
    rollout = await Rollout(session, served.facade).seed()
    await until_usage(served.broker, starting=1)
    call = asyncio.create_task(rollout.call("increment"))
    served.stack.switch("hold-deploy", on=False)
    assert await call == "1"
    await rollout.verify()


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (row(3, task_id="count-99"), 'task_id "count-99", but all[3] is "count-3"'),
        (row(split="valid"), 'no split "valid". It has: all, eval.'),
        (row(99), "no index 99"),
        (row(-1), "no index -1"),
        (row() | {"index": True}, "needs a split and an index"),
        (row() | {"index": 10**19}, "needs a split and an index"),
        (row(responses_create_params={"input": [], "tools": [{"name": "read"}]}), "show the model: act, increment."),
    ],
)
async def test_a_bad_row_is_seeded_and_then_masked_with_the_reason(served, session, bad, reason):
    assert_masked(await Rollout(session, served.facade, bad).count_to(1), Kind.BAD_ROW, reason)


@pytest.mark.parametrize("index", ["7", 7.0, " 7"])
async def test_an_index_that_a_spreadsheet_retyped_is_the_same_index(served, session, index):
    verdict = await Rollout(session, served.facade, row(7) | {"index": index}).count_to(1)
    assert verdict["reward"] == reward_for(7, 1)


async def test_a_tool_that_appears_in_a_later_turn_must_be_in_the_row_too(served, session):
    rollout = await Rollout(session, served.facade).seed()
    await rollout.call("act", {"do": "offer"})
    assert_masked(await rollout.verify(), Kind.BAD_ROW, "surprise")


async def test_a_failed_deploy_is_masked_with_its_cause(served, session):
    served.stack.switch("fail-deploy", text="the registry is down")
    verdict = await Rollout(session, served.facade).count_to(1)
    served.stack.switch("fail-deploy", on=False)
    assert_masked(verdict, Kind.DEPLOY_FAILED, "the registry is down")


async def test_an_environment_that_raises_is_masked(served, session):
    rollout = await Rollout(session, served.facade).seed()
    await rollout.call("act", {"do": "raise", "message": "x" * 5000})
    verdict = await rollout.verify()
    assert_masked(verdict, Kind.ENVIRONMENT_ERROR, "RuntimeError")
    assert len(verdict["failure_reason"]) <= 2000


async def test_the_policys_mistakes_go_back_as_text_and_are_scored(served, session):
    rollout = await Rollout(session, served.facade).seed()
    assert "no tool named 'decrement'" in await rollout.call("decrement")
    for arguments in (b"[1]", b"3", b'"x"'):
        assert "must be a JSON object" in await rollout.call("increment", arguments)
    assert "not valid JSON" in await rollout.call("increment", b"{oops")
    assert [await rollout.call("increment", empty) for empty in (b"", b"null")] == ["1", "2"]
    verdict = await rollout.verify()
    assert (verdict["reward"], verdict["mask_sample"]) == (2, False)


@pytest.mark.parametrize("megabytes", [1, 32])
async def test_verify_echoes_token_ids_and_logprobs_unchanged(served, session, megabytes):
    chance, tokens = random.Random(0), megabytes * 42_000
    transcript = response()
    transcript["output"][0] |= {
        "generation_token_ids": [chance.randrange(150_000) for _ in range(tokens)],
        "generation_log_probs": [-chance.expovariate(1) for _ in range(tokens)],
    }
    assert len(orjson.dumps(transcript)) > megabytes << 20
    rollout = await Rollout(session, served.facade).seed()
    verdict = await rollout.verify(transcript)
    assert verdict["response"] == transcript
    assert {name: verdict[name] for name in rollout.row} == rollout.row


async def test_a_row_that_holds_an_old_verdict_gets_only_the_new_one(served, session):
    stale = {"reward": 9, "mask_sample": True, "reward_components": {"a": 9}, "instance_config": {"image": "x"}}
    rollout = await Rollout(session, served.facade, row(**stale)).seed()
    reply = await rollout.post("verify", rollout.row | {"response": response()})
    assert reply.text.count('"reward"') == 1 and "reward_components" not in reply.json
    assert (reply.json["reward"], reply.json["instance_config"]) == (0, {"image": "x", "mask_sample": False})


async def test_every_reply_sets_the_cookie_errors_too(served, session):
    rollout = await Rollout(session, served.facade).seed()
    requests = [("increment", b"{}"), ("nothing", b"{}"), ("a.b", b"{"), ("verify", b"{"), ("verify", b"{}")]
    requests += [("seed_session", b"{}"), ("aggregate_metrics", b"[]"), ("mcp", b"{}"), ("read", bytes(17 << 20))]
    replies = [await rollout.post(path, body) for path, body in [*requests, ("close_session", b"{}")]]
    assert all(reply.cookies for reply in replies)
    assert {reply.status for reply in replies} == {200, 400, 409, 413, 422}


async def test_close_ends_the_episode_and_a_later_verify_is_masked(served, session):
    rollout = await Rollout(session, served.facade).seed()
    await rollout.call("increment")
    assert [(await rollout.post("close_session")).status for _ in range(2)] == [200, 200]
    name = served.stack.events("increment")[-1][1]
    await until(lambda: ["close", name] in served.stack.events("close"))
    assert_masked(await rollout.verify(), Kind.CLOSED, "closed")


async def test_a_cookie_jar_can_be_used_again_after_verify(served, session):
    rollout = Rollout(session, served.facade)
    assert [(await rollout.count_to(count))["reward"] for count in (2, 1)] == [2, 1]


async def test_requests_without_an_episode_say_so(served, session):
    rollout = Rollout(session, served.facade)
    assert "seed_session" in await rollout.call("increment")
    assert_masked(await rollout.verify(), Kind.LOST, "cookie")
    rollout.cookies = {"episode_broker": f"{'0' * 32}.0.ol."}
    assert_masked(await rollout.verify(), Kind.LOST, "does not know")


async def test_aggregate_metrics_are_gyms_and_agree_with_those_given_without_gym(served, session):
    rewards = [1.0, 0.25, 0.0, 0.5, 0.0]
    results = [
        {"reward": reward, "mask_sample": number == 4, "_ng_task_index": number // 2, "_ng_rollout_index": number % 2}
        for number, reward in enumerate(rewards)
    ]
    gyms = (await Rollout(session, served.facade).post("aggregate_metrics", {"verify_responses": results})).json
    ours = headline(results)
    assert gyms["key_metrics"]["mean/reward"] == 0.4375
    for part in ("agent_metrics", "key_metrics"):
        assert ours[part] == pytest.approx({name: gyms[part][name] for name in ours[part]})


@pytest.mark.parametrize("adopts", [True, False])
async def test_a_second_try_in_one_episode_is_masked_and_never_gets_the_first_ones_reward(served, session, adopts):
    rollout = await Rollout(session, served.facade, adopts=adopts).seed()
    first = await rollout.verify(rollout.transcript("A first try."))
    assert_masked(await rollout.verify(rollout.transcript("A second try.")), Kind.STALE_COOKIE, "another reply")
    assert first["mask_sample"] is False
    assert await rollout.verify(rollout.transcript("A first try.")) == first


async def test_a_verify_without_a_seed_is_masked_unless_the_source_is_a_gym_server(served, session):
    assert_masked(await Rollout(session, served.facade).verify(), Kind.LOST, "Keep the seed's cookie")
