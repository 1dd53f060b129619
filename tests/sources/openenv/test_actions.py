"""Environments with actions of their own, and MCP environments that answer only `tools/list`."""

import contextlib
import json

import aiohttp
import jsonschema
import orjson
import pytest
from aiohttp import web
from pydantic import BaseModel, TypeAdapter

from broker.episodes import Answer, BrokerError, EpisodeFailed, Kind, Output, Task
from broker.sources import BadArguments
from broker.sources.compliance import CHECKS, run_check
from broker.sources.forwarding.calls import ENDED
from broker.sources.openenv import session_watch
from broker.sources.openenv.actions import Actions
from broker.sources.openenv.connection import OpenEnvConnection
from broker.sources.openenv.source import OpenEnvSource
from broker.sources.protocol import SourceFull
from examples.ports import free_port
from tests.stack import until

RED = {"piece": {"colour": "red"}}


@pytest.fixture
async def start(openenv_server):
    """Starts an episode of the environment at a path, or at a whole address, from a row with these fields."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(path, reward="", task=None, **row):
            source = OpenEnvSource(path if "://" in path else f"{openenv_server.url}/{path}", reward)
            await source.open()
            stack.push_async_callback(source.close)
            episode = await source.start(task or Task("", 0, row=orjson.dumps(row)))
            stack.push_async_callback(episode.close)
            return episode

        yield start


async def count(server, what):
    async with aiohttp.request("GET", f"{server.url}/{what}") as reply:
        return await reply.json()


def step(episode, action):
    return episode.call("step", orjson.dumps(action))


async def right_total(episode):
    first = json.loads((await episode.call("observe", b"{}")).text)
    return sum(first.get("metadata", first)["numbers"])


async def outcome(episode):
    verdict = await episode.score(Answer())
    return verdict.failure or verdict.reward


@pytest.mark.parametrize(("reward", "expected"), [("sum", 0.75), ("last", 1)])
async def test_the_model_steps_and_reads_each_observation_without_any_copy_of_its_reward(start, reward, expected):
    episode = await start("constant", reward)
    assert [tool.name for tool in episode.tools] == ["step"]
    wrong, right, late = [await step(episode, {"total": total}) for total in (4, 5, 5)]
    assert json.loads(wrong.text) == {"numbers": [2, 3], "metadata": {"parts": [{"rule": "add"}]}}
    assert (json.loads(right.text)["done"], right.done, late) == (True, True, ENDED)
    assert await outcome(episode) == expected


async def test_the_tools_schema_is_the_actions_with_its_definitions_written_out(start):
    [tool] = (await start("faulty")).tools
    assert list(tool.parameters["properties"]) == ["piece", "square", "word", "anything", "fault"]
    assert tool.parameters["properties"]["piece"]["properties"]["colour"]["enum"] == ["red", "blue"]
    assert "$" not in json.dumps(tool.parameters)


class Tree(BaseModel):
    default: int
    metadata: str = ""
    children: "list[Tree]" = []


class Wait(BaseModel):
    seconds: int


@pytest.mark.parametrize("action", [Tree, Tree | Wait])
def test_a_schema_that_refers_to_itself_accepts_what_it_did(action):
    schema = Actions(TypeAdapter(action).json_schema()).step_tool.parameters
    validator = jsonschema.Draft202012Validator(schema)
    assert "$ref" not in schema
    assert validator.is_valid({"default": 1, "children": [{"default": 2, "children": [{"default": 3}]}]})
    assert not validator.is_valid({"default": 1, "children": [{"default": 2, "children": [{}]}]})
    assert not validator.is_valid({"default": 1, "metadata": 5})


async def test_an_action_class_that_would_accept_a_request_for_tools_is_never_sent_one(start, openenv_server):
    before = await count(openenv_server, "steps")
    episode = await start("loose")
    assert await count(openenv_server, "steps") == before
    assert await outcome(episode) == 0


async def test_actions_that_only_look_like_tool_calls_are_taken_by_step(start):
    episode = await start("call-like")
    assert [tool.name for tool in episode.tools] == ["step"]
    await step(episode, {"tool_name": "add", "total": 5})
    assert await outcome(episode) == 1


@pytest.mark.parametrize("reward", ["sum", "last"])
@pytest.mark.parametrize("path", ["quiz", "own-call"])
async def test_a_model_that_does_nothing_scores_zero(start, path, reward):
    assert await outcome(await start(path, reward)) == 0


@pytest.mark.parametrize(
    ("action", "told"),
    [
        ({}, "piece: Field required"),
        ({"piece": {"colour": "green"}}, "piece.colour: Input should be 'red' or 'blue'"),
        (RED | {"other": 1}, "other: Extra inputs"),
        (RED | {"metadata": 5}, "metadata: Input should be a valid dictionary"),
        (RED | {"metadata": 5, "square": "x"}, "square: Input should be a valid integer"),
        (RED | {"word": "type"}, "no such type"),
        (RED | {"word": "custom"}, "the parts do not match"),
        (RED | {"type": []}, "unhashable"),
        (RED | {"anything": json.loads("[" * 250 + "]" * 250)}, "nested more than"),
    ],
)
async def test_an_action_that_does_not_validate_is_the_models_mistake(start, openenv_server, action, told):
    episode = await start("faulty")
    before = await count(openenv_server, "steps")
    with pytest.raises(BadArguments, match=told):
        await step(episode, action)
    assert await count(openenv_server, "steps") == before
    assert await outcome(episode) == 0
    await step(episode, RED)
    assert await outcome(episode) == 0.5


@pytest.mark.parametrize("word", ["value", "whole"])
async def test_an_invalid_action_that_ends_the_session_leaves_the_reward_so_far(start, word):
    episode = await start("faulty")
    await step(episode, RED)
    with pytest.raises(BadArguments, match="has ended the episode"):
        await step(episode, RED | {"word": word})
    assert await step(episode, RED) == ENDED
    assert await outcome(episode) == 0.5


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("observation", "square: Input should be 0 or 1"),
        ("metadata", "metadata: Input should be a valid dictionary"),
        ("judge", "Invalid JSON"),
        ("validator", "SESSION_ERROR"),
        ("raise", "caught fire"),
    ],
)
async def test_an_error_in_the_environments_own_code_is_not_the_models(start, openenv_server, fault, cause):
    episode = await start("faulty")
    before = await count(openenv_server, "steps")
    with pytest.raises(EpisodeFailed, match=cause) as raised:
        await step(episode, RED | {"fault": fault, "square": 2})
    assert raised.value.failure.kind == Kind.ENVIRONMENT_ERROR
    assert await count(openenv_server, "steps") == before + 1


async def test_a_last_reward_of_nan_masks_the_episode(start):
    episode = await start("constant", reset={"prize": "nan"})
    await step(episode, {"total": 5})
    assert (await outcome(episode)).kind == Kind.SCORING_FAILED


async def test_an_error_in_the_resets_observation_is_the_reason(start):
    with pytest.raises(EpisodeFailed, match="JUDGE_KEY is not set"):
        await start("quiz", reset={"error": "JUDGE_KEY is not set"})


async def test_the_gaps_and_floats_of_a_data_frame_change_nothing(start):
    plain = await start("quiz", reset={"seed": 7}, observe=True)
    framed = await start("quiz", reset={"seed": 7.0, "scale": None}, observe=1.0, observation_digest=None)
    assert await right_total(framed) == await right_total(plain)


async def test_an_episode_that_the_server_closed_as_idle_is_lost_and_a_live_one_is_not(
    start, openenv_server, monkeypatch
):
    monkeypatch.setattr(session_watch, "_SHORTEST_TIMEOUT", 0)
    live = await start("constant")
    before = await count(openenv_server, "open_quizzes")
    expired = {"step": await start("expiring-quiz"), "answer": await start("expiring-own-call")}

    async def reaped():
        return await count(openenv_server, "open_quizzes") == before

    await until(reaped, "the server to close the sessions")
    for tool, episode in expired.items():
        with pytest.raises(EpisodeFailed, match="session_timeout") as raised:
            await episode.call(tool, b'{"total": 1}')
        assert raised.value.failure.kind == Kind.LOST
    assert (await step(live, {"total": 5})).done


async def test_an_environment_that_answers_only_tools_list_is_called_by_steps_which_have_rewards(start):
    episode = await start("own-call", observe=True)
    assert [tool.name for tool in episode.tools] == ["observe", "answer"]
    assert episode.tools[1].parameters["required"] == ["total"]
    totals = ["many", -1, await right_total(episode)]
    invalid, wrong, right = [await episode.call("answer", orjson.dumps({"total": total})) for total in totals]
    assert (invalid.is_error, wrong, right) == (True, Output("wrong"), Output("right", done=True))
    assert await outcome(episode) == 0.75


async def test_an_environment_with_tools_and_actions_offers_both(start):
    episode = await start("both", observe=True)
    assert [tool.name for tool in episode.tools] == ["observe", "step", "answer"]
    action = {"total": await right_total(episode)}
    assert (await episode.call("answer", b"{}")).is_error
    assert await episode.call("answer", orjson.dumps(action)) == Output("right")
    await step(episode, action)
    assert await outcome(episode) == 1


async def test_a_tool_call_that_is_answered_by_an_observation_of_the_environments_own_is_read_as_that(start):
    output = await (await start("own-answers")).call("answer", b"{}")
    assert (json.loads(output.text)["error"], output.is_error) == ("try again", True)


async def test_an_environments_own_observe_keeps_its_name(start):
    episode = await start("observing", observe=True)
    assert (await episode.call("observe", b"{}")).text == "the weather is fine"
    assert "numbers" in (await episode.call("observe_first", b"{}")).text


async def test_a_listed_task_of_an_action_environment_offers_its_first_observation(start):
    episode = await start("prompted", task=Task("train", 0))
    await step(episode, {"total": await right_total(episode)})
    assert await outcome(episode) == 1


@pytest.mark.parametrize(("path", "cause"), [("undescribed", "GET /schema"), ("unmade", "could not make its env")])
async def test_a_server_that_cannot_be_played_is_refused_by_cause(start, path, cause):
    with pytest.raises(BrokerError, match=cause):
        await start(path)


@pytest.mark.parametrize("check", CHECKS)
async def test_the_source_is_compliant(openenv_server, check):
    await run_check(check, OpenEnvSource(f"{openenv_server.url}/constant"))


async def test_an_environments_own_value_error_is_not_the_models_because_the_server_is_full(start, monkeypatch):
    episode = await start("faulty")
    dial = OpenEnvConnection.dial
    refusals = [SourceFull(), SourceFull()]

    async def dial_a_busy_server(upstream):
        if refusals:
            raise refusals.pop()
        return await dial(upstream)

    monkeypatch.setattr(OpenEnvConnection, "dial", dial_a_busy_server)
    with pytest.raises(EpisodeFailed, match="SESSION_ERROR"):
        await step(episode, RED | {"fault": "validator"})


@contextlib.asynccontextmanager
async def scripted_server(*, close=None, knows=lambda: True):
    """Its reset earns a half. A step earns 1, unless it hangs up with `close`. `/mcp` knows a session if `knows()`."""

    async def session(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            kind = message.json()["type"]
            if kind == "mcp":
                await socket.send_json({"type": "mcp", "data": {"result": {"session_id": "one"}}})
            elif kind == "close" or (kind == "step" and close):
                await socket.close(**close or {})
            else:
                data = {"observation": {}, "reward": 1 if kind == "step" else 0.5}
                await socket.send_json({"type": "observation", "data": data})
        return socket

    async def schema(_):
        return web.json_response({"action": Wait.model_json_schema()})

    async def mcp(_):
        return web.json_response({"error": {"message": "Method not found" if knows() else "Unknown session_id: one"}})

    app = web.Application()
    app.add_routes([web.get("/ws", session), web.get("/schema", schema), web.post("/mcp", mcp)])
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    port = free_port()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        await runner.cleanup()


async def test_an_action_too_large_for_the_server_leaves_the_reward_so_far(start):
    async with scripted_server(close={"code": 1009}) as url:
        episode = await start(url)
        with pytest.raises(BadArguments, match="larger than the environment takes"):
            await step(episode, {})
        assert await outcome(episode) == 0.5


async def test_a_server_that_hangs_up_for_a_late_pong_has_its_limit_named(start):
    async with scripted_server(close={"code": 1011, "message": b"keepalive ping timeout"}) as url:
        with pytest.raises(EpisodeFailed, match="--ws-ping-timeout") as raised:
            await step(await start(url), {})
    assert raised.value.failure.kind == Kind.LOST


@pytest.mark.parametrize("answers", [[False], [True, False, False, True]])
async def test_a_session_that_only_one_of_a_servers_processes_knows_is_not_taken_for_closed(
    start, monkeypatch, answers
):
    monkeypatch.setattr(session_watch, "_SHORTEST_TIMEOUT", 0)
    given = iter(answers)
    async with scripted_server(knows=lambda: next(given, False)) as url:
        episode = await start(url)
        for _ in range(2):
            await step(episode, {})
        assert await outcome(episode) == 2.5
