"""The OpenEnv source beside OpenEnv's own client, on the same server."""

import asyncio
import contextlib
import json
from unittest import mock

import aiohttp
import orjson
import pytest

from broker.episodes import Answer, EpisodeFailed, Kind, Task
from broker.sources.openenv import connection, session_watch
from broker.sources.openenv.bundle import BundleEpisode
from broker.sources.openenv.observation import Observation
from broker.sources.openenv.source import OpenEnvSource
from broker.sources.reward import Reward
from tests.stack import until


@pytest.fixture
async def starter(openenv_server):
    """Opens the environment at a path, and gives a function that starts an episode with a reset's arguments."""
    async with contextlib.AsyncExitStack() as stack:

        async def starter(path):
            source = OpenEnvSource(f"{openenv_server.url}/{path}")
            await source.open()
            stack.push_async_callback(source.close)

            async def start(**reset):
                episode = await source.start(Task("", 0, row=orjson.dumps({"reset": reset})))
                stack.push_async_callback(episode.close)
                return episode

            return start

        yield starter


async def directly(url, calls, **reset):
    """The names of the tools, and each call's step."""
    from openenv.core.env_server.mcp_types import CallToolAction
    from openenv.core.mcp_client import MCPToolClient

    async with MCPToolClient(url) as client:
        await client.reset(**reset)
        names = [tool.name for tool in await client.list_tools()]
        return names, [await client.step(CallToolAction(tool_name=tool, arguments={})) for tool in calls]


async def test_listing_spends_no_step_and_shows_each_episodes_own_tools(starter, openenv_server):
    names, steps = await directly(f"{openenv_server.url}/budgeted", ["greet"] * 3, name="greet")
    assert (names, steps[-1].reward) == (["overdue", "greet"], 1)
    start = await starter("budgeted")

    async def play(name):
        episode = await start(name=name)
        assert [tool.name for tool in episode.tools] == ["overdue", name]
        assert [(await episode.call(name, b"{}")).done for _ in steps] == [step.done for step in steps]
        return (await episode.score(Answer())).reward

    assert await asyncio.gather(*(play(f"greet{number}") for number in range(4))) == [1] * 4
    assert await play("later") == 1


async def test_a_tool_that_only_a_step_lists_is_offered(starter):
    episode = await (await starter("modal"))()
    assert [tool.name for tool in episode.tools] == ["add", "peek"]
    assert (await episode.call("peek", b"{}")).text == "0"


async def test_a_result_without_text_reads_as_its_structured_content(starter, openenv_server):
    _, [step] = await directly(f"{openenv_server.url}/budgeted", ["overdue"], name="greet")
    output = await (await (await starter("budgeted"))(name="greet")).call("overdue", b"{}")
    assert json.loads(output.text) == step.observation.result["structured_content"] == {"result": []}


async def test_a_tools_own_data_is_read_whole_though_it_has_a_list_called_content(starter, openenv_server):
    _, [step] = await directly(f"{openenv_server.url}/paged", ["add"])
    output = await (await (await starter("paged"))()).call("add", b"{}")
    assert json.loads(output.text) == step.observation.result == {"content": [], "page": 4}


async def test_an_idle_session_is_kept_alive_where_its_end_could_not_be_seen_and_is_lost_elsewhere(
    starter, openenv_server, monkeypatch
):
    async def open_sessions():
        async with aiohttp.request("GET", f"{openenv_server.url}/open_sessions") as reply:
            return await reply.json()

    monkeypatch.setattr(connection, "_PING_SECONDS", 0.05)
    with mock.patch.object(session_watch.WatchedSession, "ask", return_value=b"Unknown session_id"):
        unwatched = await (await starter("forgetful"))()
    await unwatched.call("add", b'{"amount": 1}')
    watched = await (await starter("forgetful"))()
    before = await open_sessions()

    async def reaped():
        return await open_sessions() < before

    await until(reaped, "the server to close the idle session")
    with pytest.raises(EpisodeFailed, match="session_timeout"):
        await watched.call("add", b'{"amount": 1}')
    assert (await unwatched.call("add", b'{"amount": 1}')).text == "count is 2"


async def test_a_bundle_servers_own_reward_of_nan_masks_and_the_score_is_not_used_instead():
    ended = Observation({"metadata": {"scores": {"value": 1.0}}}, reward=None, done=True)
    server = mock.Mock(step=mock.AsyncMock(return_value=ended))
    verdict = await BundleEpisode(server, Reward()).score(Answer())
    assert (verdict.failure.kind, verdict.scores) == (Kind.SCORING_FAILED, {"value": 1})
