"""Resources servers from Gym's wheel, behind a facade and a broker and behind the source alone."""

import asyncio
import contextlib

import aiohttp
import orjson
import pytest

from broker.episodes import Answer, EpisodeFailed, Kind, Task
from broker.sources import script
from broker.sources.compliance import CHECKS, run_check
from broker.sources.gym.source import GymSource
from tests.sources.rollouts import TypedRollout
from tests.stack import Rollout, Stack, until_usage
from tests.upstreams import GYM_COUNTER as COUNTER
from tests.upstreams import gym_data, gym_server

WEATHER = "example_mcp_weather"
SERVERS = {
    COUNTER: {},
    WEATHER: {"expose_tools_over_mcp": True},
    "example_multi_step": {},
    "example_tool_call_multireward": {},
    "example_single_tool_call": {},
}


@pytest.fixture(scope="module")
def servers(gym_counter):
    with contextlib.ExitStack() as stack:
        others = {name: stack.enter_context(gym_server(name, **SERVERS[name])) for name in SERVERS if name != COUNTER}
        yield {COUNTER: gym_counter} | others


@pytest.fixture(scope="module")
def facades(servers, tmp_path_factory):
    """One for each server, all on one broker."""

    async def start(stack):
        broker = await stack.broker(*(f"{name}=gym+{server.url}" for name, server in servers.items()), source=None)
        return await asyncio.gather(*(stack.facade(broker, f"--bundle={name}") for name in servers))

    with contextlib.closing(Stack(tmp_path_factory.mktemp("gym"))) as stack:
        yield dict(zip(servers, asyncio.run(start(stack)), strict=True))


@contextlib.asynccontextmanager
async def opened(server):
    source = GymSource(f"gym+{server.url}")
    await source.open()
    try:
        yield source
    finally:
        await source.close()


def task_of(row):
    return Task("", 0, row=orjson.dumps(row))


def rollouts(name):
    """Each recorded response with its row. A recording leaves out the row's answer key, so they pair by prompt."""

    def prompt(row):
        return [item.get("content") for item in row["responses_create_params"]["input"]]

    rows = gym_data(name)
    for recorded in gym_data(name, "example_rollouts.jsonl"):
        row = next(row for row in rows if prompt(row) == prompt(recorded))
        calls = [item for item in recorded["response"]["output"] if item["type"] == "function_call"]
        yield row, [(call["name"], call["arguments"].encode()) for call in calls], recorded["response"]


async def replay(url, row, calls, response):
    """Plays a rollout as Gym's agent would, against any server with Gym's routes."""
    jar = aiohttp.CookieJar(unsafe=True, quote_cookie=False)
    async with aiohttp.ClientSession(url, cookie_jar=jar, headers={"Content-Type": "application/json"}) as client:
        async with client.post("/seed_session", json=row) as seeded:
            seeded.raise_for_status()
        outputs = []
        for name, arguments in calls:
            async with client.post(f"/{name}", data=arguments) as reply:
                outputs.append((reply.status, reply.content_type, await reply.text()))
        async with client.post("/verify", json=row | {"response": response}) as verified:
            verified.raise_for_status()
            return outputs, await verified.json()


def assert_same(through, direct):
    """The facade adds NeMo RL's flag, and names the episode."""
    assert through[0] == direct[0]
    assert {key: through[1][key] for key in direct[1]} == direct[1]
    assert through[1].keys() - direct[1].keys() <= {"instance_config", "agent_ref", "broker_episode", "broker_version"}
    assert through[1]["instance_config"] == {"mask_sample": False}


@pytest.mark.parametrize("name", SERVERS)
async def test_recorded_rollouts_give_the_same_outputs_and_verify_reply_as_played_directly(servers, facades, name):
    recorded = list(rollouts(name))
    replies = await asyncio.gather(*(replay(facades[name].url, *rollout) for rollout in recorded))
    for rollout, through in zip(recorded, replies, strict=True):
        outputs, reply = await replay(servers[name].url, *rollout)
        if name == WEATHER:  # its rows show no tools, so they are called over MCP, which has no content types
            outputs = [(status, "text/plain", text) for status, _, text in outputs]
        assert_same(through, (outputs, reply))
    assert len(replies) == 5
    assert max(reply["reward"] for _, reply in replies) > 0


@pytest.mark.parametrize("name", SERVERS)
async def test_the_typed_flow_gives_the_legacy_flows_outputs_and_rewards(servers, facades, session, name):
    for row, calls, response in rollouts(name):
        outputs, direct = await replay(servers[name].url, row, calls, response)
        rollout = await TypedRollout(session, facades[name], row).seed()
        assert [await rollout.call(*call) for call in calls] == [text for *_, text in outputs]
        reply = await rollout.verify(response)
        await rollout.close()
        assert (reply["reward"], reply["mask_sample"]) == (direct["reward"], False)


async def test_a_policys_mistakes_read_as_they_do_when_played_directly(servers, facades):
    row, calls, response = next(rollouts(COUNTER))
    tool = calls[0][0]
    mistakes = [("no_such_tool", b"{}"), (tool, b"{}"), (tool, b"[1]"), (tool, b""), (tool, b'{"count": "x"}')]
    direct = await replay(servers[COUNTER].url, row, mistakes, response)
    assert_same(await replay(facades[COUNTER].url, row, mistakes, response), direct)
    assert all(status >= 400 for status, *_ in direct[0])


async def test_episodes_spread_over_replicas_and_only_those_of_one_that_stops_are_masked(servers, stack, session):
    row, calls, response = next(rollouts(COUNTER))
    with gym_server(COUNTER) as second:
        _, direct = await replay(second.url, row, calls, response)
        broker = await stack.broker(source=f"gym+{servers[COUNTER].url},{second.url}")
        facade = await stack.facade(broker)
        playing = [await Rollout(session, facade, row).seed() for _ in range(6)]
        await until_usage(broker, active=6)
        for call in calls:
            await asyncio.gather(*(rollout.call(*call) for rollout in playing))
        before = [await rollout.verify(response) for rollout in playing[:2]]
    after = [await rollout.verify(response) for rollout in playing[2:]]
    _, fresh = await replay(facade.url, row, calls, response)

    assert [reply["reward"] for reply in [*before, fresh]] == [direct["reward"]] * 3 == [1] * 3
    assert {(reply["failure_kind"], reply["reward"]) for reply in after} == {(None, 1), (Kind.LOST, 0)}


async def test_tools_that_the_row_does_not_show_are_listed_and_called_over_mcp(servers):
    async with opened(servers[WEATHER]) as source:
        episode = await source.start(task_of(gym_data(WEATHER)[0]))
        [tool] = episode.tools
        assert (tool.name, tool.parameters["required"]) == ("get_weather", ["city"])
        assert (await episode.call("get_weather", b'{"town": 1}')).is_error
        assert "Unknown tool" in (await episode.call("get_rain", b"{}")).text
        await episode.close()


async def test_a_typed_seed_can_be_played_again_after_its_close(servers):
    name = "example_multi_step"
    row, calls, response = next(rollouts(name))
    seed = {
        "resources_session_id": "session",
        "episode_id": {"rollout_id": "r0", "attempt": 0},
        "task_id": {"taskset": "set", "task_id": "0"},
        "task_data": {key: value for key, value in row.items() if key != "responses_create_params"},
    }
    async with opened(servers[name]) as source:
        for _ in range(2):
            episode = await source.start(task_of(seed))
            assert (await episode.call(*calls[0])).status == 200
            verdict = await episode.score(Answer(request=orjson.dumps(row | {"response": response})))
            await episode.close()
            assert (verdict.reward, verdict.failure) == (1, None)


async def test_a_row_that_the_server_rejects_is_a_bad_row_with_its_reason(servers):
    async with opened(servers[COUNTER]) as source:
        with pytest.raises(EpisodeFailed, match="initial_count") as raised:
            await source.start(task_of({}))
    assert raised.value.failure.kind == Kind.BAD_ROW


async def test_an_idle_episode_is_lost_when_its_server_restarts_and_never_scored_on_forgotten_state(servers):
    server, task = servers[COUNTER], task_of(gym_data(COUNTER)[0])
    async with opened(server) as source:
        episode = await source.start(task)
        await episode.call("increment_counter", b'{"count": 1}')
        server.kill()
        server.start()
        await asyncio.to_thread(lambda: server.url)
        with pytest.raises(EpisodeFailed, match="went down") as raised:
            await episode.score(script.answer(task))
        assert raised.value.failure.kind == Kind.LOST
        await episode.close()

        fresh = await source.start(task)
        assert (await fresh.call("get_counter_value", b"{}")).status == 200
        await fresh.close()


@pytest.mark.parametrize("name", [COUNTER, WEATHER])
@pytest.mark.parametrize("check", CHECKS)
async def test_the_source_is_compliant(servers, name, check):
    await run_check(check, GymSource(f"gym+{servers[name].url}"), row=orjson.dumps(gym_data(name)[0]))
