"""A recorded rollout that comes to /verify without a cookie, as `gym eval reverify` posts it."""

import asyncio
import json
import os
import signal

import pytest

from broker.episodes import Kind
from tests.counting import reward_for, row
from tests.stack import Rollout, assert_masked, response, until, until_usage, workers

INCREMENT = ("increment", "{}")
OWN_VERIFY = ("verify", json.dumps(row() | {"response": response()}))
BELOW_ZERO = ("act", '{"do": "verdict", "verdict": {"reward": -2}}')


async def recorded(rollout, calls):
    """Plays as Gym's agent does. Returns the transcript and the verify's reply."""
    await rollout.seed()
    items = []
    for number, (name, arguments) in enumerate(calls):
        try:
            output = await rollout.call(name, json.loads(arguments))
        except ValueError as error:
            output = f"Invalid tool call arguments: {error}"
        items.append({"type": "function_call", "call_id": f"c{number}", "name": name, "arguments": arguments})
        items.append({"type": "function_call_output", "call_id": f"c{number}", "output": output})
    transcript = {"output": items + response("Counted.")["output"]}
    return transcript, await rollout.verify(transcript)


def counted_to(count):
    """A transcript whose calls are all made in one turn, and all have the same id."""
    calls = [{"type": "function_call", "call_id": "c", "name": "increment", "arguments": "{}"}] * count
    outputs = [{"type": "function_call_output", "call_id": "c", "output": str(n + 1)} for n in range(count)]
    return {"output": [*calls, *outputs]}


async def mode(session, facade):
    return await (await session.get(f"{facade.url}/reverify_mode")).json()


ROLLOUTS = {
    "no call": ([], 0),
    "plain": ([INCREMENT, ("read", "null"), INCREMENT], 2),
    "mistakes": ([("increment", "{"), ("nothing", "{}"), ("increment", "[]"), ("", "{}"), ("a%2F", "{}")], 0),
    "names that a URL changes": (
        [("increment?x=1", "{}"), ("a/../increment", "{}"), ("ng-rollout/r/increment", "{}")],
        3,
    ),
    "refused routes": (
        [(name, "{}") for name in ("verify", "seed_session", "aggregate_metrics", "mcp")] + [INCREMENT],
        1,
    ),
    "a close": ([INCREMENT, ("close_session", "{}"), INCREMENT], 1),
    "a close at once": ([("close_session", "{}"), INCREMENT], 0),
    "a forfeit": ([INCREMENT, OWN_VERIFY, INCREMENT], 0),
    "a forfeit below zero": ([BELOW_ZERO, OWN_VERIFY], -2),
}


async def test_whatever_the_model_did_its_rollout_gets_the_same_reward_again(stack, session):
    broker = await stack.broker("--replay")
    facade = await stack.facade(broker)
    assert await mode(session, facade) == "stateless"
    for name, (calls, reward) in ROLLOUTS.items():
        transcript, first = await recorded(Rollout(session, facade), calls)
        again = await Rollout(session, facade).verify(transcript)
        assert (first["mask_sample"], again["mask_sample"]) == (False, False), (name, first, again["failure_reason"])
        assert (first["reward"], again["reward"]) == (reward, reward), name
        assert again["broker_episode"] != first["broker_episode"]
    await until_usage(broker, held_slots=0)


async def test_a_call_that_was_never_run_is_not_run_now_and_the_last_reply_is_scored(stack, session):
    facade = await stack.facade(await stack.broker("--replay"))
    transcript = {"output": counted_to(2)["output"] + response("Two.", "increment")["output"]}
    assert (await Rollout(session, facade, row(5)).verify(transcript))["reward"] == reward_for(5, 2)
    assert [words[2] for words in stack.events("score")] == ["Two."]


async def test_a_rollout_that_goes_another_way_is_masked_and_never_scored(stack, session):
    broker = await stack.broker("--replay")
    facade = await stack.facade(broker)
    transcript, _ = await recorded(Rollout(session, facade), [INCREMENT, ("act", '{"do": "random"}'), INCREMENT])
    again = await Rollout(session, facade).verify(transcript)
    assert_masked(again, Kind.DIVERGED, 'call 2 ("act") of the transcript answered differently')
    assert transcript["output"][3]["output"] in again["failure_reason"]
    await until_usage(broker, held_slots=0)
    assert (len(stack.events("increment")), len(stack.events("score"))) == (3, 1)

    no_call = {"output": counted_to(1)["output"][1:]}
    assert_masked(await Rollout(session, facade).verify(no_call), Kind.LOST, "answers no call")


@pytest.mark.parametrize(("broker_flags", "facade_flags"), [((), ()), (("--replay",), ("--mcp",))])
async def test_without_replay_or_with_mcp_nothing_is_played(stack, session, broker_flags, facade_flags):
    facade = await stack.facade(await stack.broker(*broker_flags), *facade_flags)
    assert await mode(session, facade) == "unsupported"
    for transcript in (counted_to(0), counted_to(2)):
        assert_masked(await Rollout(session, facade).verify(transcript), Kind.LOST, "--replay")
    assert stack.events("start") == []


async def test_the_mode_is_unknown_while_the_broker_is_away(stack, session):
    broker = await stack.broker("--replay")
    facade = await stack.facade(broker)
    broker.signal(2)
    await broker.ended()
    assert await mode(session, facade) == "unknown"


async def test_a_model_cannot_have_a_transcript_of_its_own_making_scored(stack, session):
    """Its posts have the cookie, so they are about its own episode however they are spelled."""
    facade = await stack.facade(await stack.broker("--replay"))
    rollout = await Rollout(session, facade, row(7)).seed()
    guess = {"responses_create_params": row()["responses_create_params"], "split": "all", "index": 7}
    for name in ("verify", "verify?x", "./verify", "ng-rollout/x/verify", "verify/", "%76erify"):
        assert "reward" not in await rollout.call(name, guess | {"response": counted_to(3)})
    assert (await rollout.verify())["reward"] == reward_for(7, 0)
    assert (len(stack.events("start")), stack.events("increment")) == (1, [])


async def test_a_model_cannot_shed_its_cookie_by_a_name_too_long_for_a_url(stack, session):
    rollout = await Rollout(session, await stack.facade(await stack.broker("--replay"))).seed()
    for name in ("x" * 70_000, "漢" * 8000, "🙂" * 200_000):
        assert (await rollout.call(name)).startswith("There is no tool named")
    assert await rollout.call("increment?" + "x" * 70_000) == "1"
    assert (await rollout.verify())["reward"] == 1


async def test_thousands_at_once_share_a_few_slots_and_outlive_their_worker(stack, session):
    broker = await stack.broker("--replay", "--capacity=16")
    facade = await stack.facade(broker)
    wanted = [(number % 32, number % 5) for number in range(2048)]
    stack.switch("hold-score")
    scoring = asyncio.gather(*(Rollout(session, facade, row(i)).verify(counted_to(count)) for i, count in wanted))
    await until(lambda: len(stack.events("score")) == 16)
    (worker,) = await workers(broker)
    os.kill(worker["pid"], signal.SIGKILL)
    stack.switch("hold-score", on=False)
    assert [verdict["reward"] for verdict in await scoring] == [reward_for(*each) for each in wanted]
    await until_usage(broker, held_slots=0, masked=[])
