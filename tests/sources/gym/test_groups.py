"""Gym's `genrm_compare`, which answers no verify of a group until it has all 16, with a scripted judge."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from broker.episodes import Kind
from examples.ports import free_port
from tests.gym_sweep.scripts import message, response_of
from tests.stack import Rollout, assert_masked, until_usage
from tests.upstreams import gym_server

GROUP = 16
SLOTS = 8
UNJUDGED = "The judge fails on this."


def response(text):
    return response_of([message(text)])


async def judge(request):
    """Each answer is the score that it should get."""
    compared = (await request.json())["metadata"]
    if UNJUDGED in compared.values():
        return web.Response(status=400)
    scores = {"score_1": float(compared["response_1"]), "score_2": float(compared["response_2"]), "ranking": 3.5}
    return web.json_response(response(json.dumps(scores)))


@pytest.fixture(scope="module")
def judge_port():
    return free_port()


@pytest.fixture(scope="module")
def replicas(judge_port):
    settings = {
        "genrm_model_server": {"type": "responses_api_models", "name": "judge"},
        "genrm_responses_create_params": {"input": []},
        "num_rollouts_per_prompt": GROUP,
    }
    with contextlib.ExitStack() as stack:
        launch = (gym_server("genrm_compare", models={"judge": judge_port}, **settings) for _ in range(2))
        yield [stack.enter_context(server) for server in launch]


@pytest.fixture(autouse=True)
async def judging(judge_port):
    async with RawTestServer(judge, port=judge_port):
        yield


def score_of(group, sibling):
    return 1 + (group * 7 + sibling) % 17 / 4


async def play(session, url, run, group, sibling, *, seeded=True, answer=None):
    params = {"input": [{"role": "user", "content": f"Question {group} of {run}."}]}
    row = {"responses_create_params": params, "_ng_task_index": group, "_ng_rollout_index": sibling}
    rollout = Rollout(session, url, row, headers={"Content-Type": "application/json"})
    if seeded:
        await rollout.seed()
    return await rollout.verify(response(answer or str(score_of(group, sibling))))


async def interleaved(session, url, run, groups, **options):
    members = [(group, sibling) for sibling in range(GROUP) for group in range(groups)]
    verdicts = await asyncio.gather(*(play(session, url, run, *member, **options) for member in members))
    return {member: (each["reward"], each["mask_sample"]) for member, each in zip(members, verdicts, strict=True)}


async def test_interleaved_groups_get_their_direct_rewards_on_fewer_slots_than_one_group(stack, session, replicas):
    broker = await stack.broker(f"--capacity={SLOTS}", "--workers=2", source=f"gym+{replicas[0].url},{replicas[1].url}")
    facade = await stack.facade(broker)

    direct = await interleaved(session, replicas[0].url, "direct", 8)
    assert direct == {member: (score_of(*member), False) for member in direct}
    assert await interleaved(session, facade, "seeded", 8) == direct
    assert await interleaved(session, facade, "unseeded", 8, seeded=False) == direct

    failed = (play(session, facade, "failed", 0, sibling, answer=UNJUDGED) for sibling in range(GROUP))
    for verdict in await asyncio.gather(*failed):
        assert_masked(verdict, "judge_failed", "GenRM judge")

    await until_usage(broker, held_slots=0)
    assert "has been scoring" not in broker.output, "the server's own word was not taken"


async def test_a_check_says_that_it_cannot_play_a_group(stack, replicas):
    status, said = await stack.run("episode-broker", "check", f"gym+{replicas[0].url}")
    assert (status, "scores only whole groups" in said) == (1, True)


async def test_a_verify_without_a_seed_ends_when_its_caller_goes(stack, session, replicas):
    broker = await stack.broker(source=f"gym+{replicas[0].url}")
    facade = await stack.facade(broker)
    alone = asyncio.create_task(play(session, facade, "alone", 0, 0, seeded=False))
    await until_usage(broker, lent=1)
    alone.cancel()
    usage = await until_usage(broker, lent=0, held_slots=0)
    assert [(each["kind"], each["count"]) for each in usage["masked"]] == [(Kind.CLOSED, 1)]


async def test_a_server_that_does_not_say_that_it_waits_still_gets_its_whole_group(stack, session):
    group = asyncio.Barrier(GROUP)

    async def handle(request):
        if request.path == "/verify":
            await group.wait()
        return web.json_response({"reward": 1})

    async with RawTestServer(handle) as server:
        source = f"gym+http://{server.host}:{server.port}"
        broker = await stack.broker(f"--capacity={SLOTS}", "--call-timeout=40", source=source)
        verdicts = await interleaved(session, await stack.facade(broker), "unsaid", 1)
    assert list(verdicts.values()) == [(1, False)] * GROUP
    assert "raise --capacity" in broker.output
