"""The calls and the last reply that the facade reads out, and clients as people write them."""

import asyncio
from collections import Counter

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.episodes import Kind, WrittenCall
from broker.rows.messages import last_reply
from broker.wire import codec
from gym_facade.transcript import read_calls
from tests.counting import row
from tests.stack import Rollout, assert_masked, exchange, response, until_usage

REASONING = {"type": "reasoning", "summary": []}


def said(text):
    return response(text)["output"]


@pytest.mark.parametrize(
    ("items", "reply"),
    [
        ([*said("42"), *said(""), REASONING, *said(" \n")], "42"),
        ([*said("42"), {"type": "message", "role": "assistant", "content": []}], "42"),
        ([*said("41"), *said(" 42\n")], " 42\n"),
        ([*said("Let me look."), *exchange("read", {}, "0"), *said("")], ""),
    ],
)
def test_blank_messages_after_the_answer_are_skipped(items, reply):
    assert last_reply({"output": items}) == reply


def test_calls_meet_their_outputs_by_id_and_are_named_as_their_paths_were_read():
    (first, one), (second, two) = exchange("a/../x?y", {}, "1", "a"), exchange("y", [], "2", "b")
    cut_off = {"type": "function_call", "call_id": "a", "name": "z", "arguments": {"as": "an object"}}
    assert read_calls({"output": [first, second, two, one, cut_off]}) == [
        WrittenCall("y", b"[]", "2"),
        WrittenCall("x", b"{}", "1"),
        WrittenCall("z", b'{"as":"an object"}', None),
    ]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(name=st.text("a/.%?#:@[]\\ \t\0é2e") | st.text(), arguments=st.text())
def test_no_name_or_arguments_that_a_model_writes_keep_its_calls_from_being_read(name, arguments):
    [call] = read_calls({"output": [{"type": "function_call", "name": name, "arguments": arguments}]})
    assert codec.decode_transcript(codec.encode_transcript([call])) == [call]


async def test_equal_calls_that_httpx_makes_at_once_all_count(served):
    async def play():
        async with httpx.AsyncClient(base_url=served.facade.url, timeout=None, verify=False) as http:
            await http.post("/seed_session", json=row())
            items = []
            for count in (1, 3, 3):
                for reply in await asyncio.gather(*(http.post("/increment", json={}) for _ in range(count))):
                    items += exchange("increment", {}, reply.text)
            verdict = (await http.post("/verify", json=row() | {"response": {"output": items}})).json()
            return verdict["reward"], verdict["failure_reason"]

    assert Counter(await asyncio.gather(*(play() for _ in range(32)))) == {(7, None): 32}


async def retried(rollout):
    await rollout.seed()
    await rollout.call("increment")
    await rollout.post("increment")  # as a retry, whose first try the transcript does not show
    return rollout


async def test_a_retry_that_ran_twice_is_masked_even_after_a_close_of_the_models(served, session):
    for closes in (False, True):
        rollout = await retried(Rollout(session, served.facade, adopts=False))
        if closes:
            await rollout.call("close_session")
            await rollout.call("increment")
        assert_masked(await rollout.verify(), Kind.UNCERTAIN_CALL, "more often")


async def test_with_replay_thousands_of_such_rollouts_are_rebuilt_on_a_few_slots(stack, session):
    broker = await stack.broker("--replay", "--capacity=16")
    facade = await stack.facade(broker, "--max-held=0")

    async def play():
        return (await (await retried(Rollout(session, facade, adopts=False))).verify())["reward"]

    assert Counter(await asyncio.gather(*(play() for _ in range(2048)))) == {1: 2048}
    await until_usage(broker, held_slots=0, replays=2048, masked=[])


async def test_a_second_verify_of_other_calls_does_not_get_the_first_ones_reward(served, session):
    rollout = Rollout(session, served.facade, adopts=False)
    first = await rollout.count_to(2)
    assert await rollout.verify() == first
    del rollout.items[2:]
    assert_masked(await rollout.verify(), Kind.STALE_COOKIE, "other calls")


@pytest.mark.parametrize("calls", [0, 1])
async def test_a_close_that_the_transcript_does_not_show_masks_whatever_the_cookie(served, session, calls):
    rollout = await Rollout(session, served.facade, adopts=False).seed()
    for _ in range(calls):
        await rollout.call("increment")
    await rollout.post("close_session")
    await rollout.call("increment")
    assert_masked(await rollout.verify(), Kind.CLOSED, "not by a call of the model's")


@pytest.mark.parametrize("replay", [[], ["--replay"]])
async def test_a_model_cannot_buy_a_mask_with_a_transcript_of_its_own(stack, session, replay):
    facade = await stack.facade(await stack.broker(*replay))
    for made_up in ([], exchange("increment", {}, "7"), exchange("read", {}, "0")):
        model = await Rollout(session, facade, adopts=False).seed()
        await model.call("increment")
        await model.call("increment")
        await model.call("verify", model.row | {"response": {"output": made_up + said("Mine.")}})
        verdict = await model.verify()
        assert (verdict["reward"], verdict["mask_sample"]) == (0, False)
