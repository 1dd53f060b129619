"""/mcp, through the official client and with what no client should send."""

import asyncio
import contextlib
import http.client
import json

import httpx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mcp import ClientSession, McpError
from mcp.client.streamable_http import streamable_http_client
from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND

from broker.episodes import MAX_ARGUMENT_BYTES, Kind
from gym_facade.replies import TOKEN_HEADER
from tests import counting
from tests.sources.rollouts import PARAMS, TypedRollout
from tests.stack import PATIENCE, Rollout, Stack, until, until_usage

HEADERS = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
NAMES = [tool.name for tool in counting.TOOLS]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with contextlib.closing(Stack(tmp_path_factory.mktemp("mcp"))) as stack:
        yield stack


@pytest.fixture(scope="module")
def facade(shared):
    return asyncio.run(shared.facade(asyncio.run(shared.broker("--capacity=64")), "--mcp"))


async def seeded(session, facade, index=0):
    """A rollout whose row leaves the tools to MCP, and the access that its seed gave."""
    rollout = Rollout(session, facade, counting.row(index, **{PARAMS: {"input": []}}), adopts=False)
    return rollout, (await rollout.post("seed_session", rollout.row)).json["mcp"]


@contextlib.asynccontextmanager
async def official_client(facade, access):
    async with (
        httpx.AsyncClient(headers=access["headers"], timeout=PATIENCE, trust_env=False, verify=False) as http,
        streamable_http_client(facade.url + access["url_path"], http_client=http) as (read, write, _),
        ClientSession(read, write) as client,
    ):
        await client.initialize()
        yield client


def call(tool, arguments=None):
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}


async def test_the_official_client_lists_and_calls_tools_in_either_flow(session, facade):
    typed = TypedRollout(session, facade)
    for rollout, access in [await seeded(session, facade), (typed, (await typed.try_seed()).json["resources_tools"])]:
        async with official_client(facade, access) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == NAMES
            for count in "12":
                result = await client.call_tool("increment")
                assert (result.content[0].text, result.isError) == (count, False)
        assert (await rollout.verify())["reward"] == counting.reward_for(0, 2)


async def test_episodes_that_play_at_once_each_see_only_their_own_tools_and_state(session, facade):
    async def play(index):
        rollout, access = await seeded(session, facade, index)
        async with official_client(facade, access) as client:
            if index % 2:
                await client.call_tool("act", {"do": "offer"})
            for count in range(1, index + 2):
                assert (await client.call_tool("increment", {"sleep": 0.01})).content[0].text == str(count)
                assert [tool.name for tool in (await client.list_tools()).tools] == NAMES + ["surprise"] * (index % 2)
            assert (await client.call_tool("surprise")).isError == (not index % 2)
        return (await rollout.verify())["reward"]

    assert await asyncio.gather(*map(play, range(8))) == [counting.reward_for(n, n + 1) for n in range(8)]


async def test_only_the_token_opens_an_episode_and_its_cookie_does_not(session, facade):
    rollout, _ = await seeded(session, facade)
    other, others = await seeded(session, facade)
    for token in [{}, {TOKEN_HEADER: ""}, {TOKEN_HEADER: "guess"}]:
        reply = await rollout.post("mcp", call("increment"), headers=HEADERS | token)
        assert reply.status == 401
        assert TOKEN_HEADER in reply.text
    unknown = await rollout.post("mcp", call("increment"), headers=HEADERS | {TOKEN_HEADER: "0" * 32})
    assert unknown.json["result"]["isError"]
    await rollout.post("mcp/", call("increment"), headers=HEADERS | others["headers"])

    assert [(await each.verify())["reward"] for each in (rollout, other)] == [0, 1]


async def test_a_model_that_calls_a_tool_named_mcp_keeps_its_cookie_and_is_scored(session, facade):
    rollout = await Rollout(session, facade).seed()
    await rollout.call("increment")
    await rollout.call("mcp")
    verdict = await rollout.verify()
    assert (verdict["reward"], verdict["mask_sample"]) == (1, False)


async def test_an_image_arrives_as_a_block_and_mistakes_as_errors_that_are_scored(session, facade):
    rollout, access = await seeded(session, facade)
    async with official_client(facade, access) as client:
        [image] = (await client.call_tool("act", {"do": "image"})).content
        assert (image.type, image.data, image.mimeType) == ("image", "aGk=", "image/png")
        assert (await client.call_tool("act", {"do": "surrogate"})).content[0].text == "a?b"
        for name in ("nothing", "verify", "close_session", "../verify", ""):
            result = await client.call_tool(name)
            assert result.isError
            assert "no tool named" in result.content[0].text
    assert not (await rollout.verify())["mask_sample"]


async def test_a_failed_episode_says_why_to_calls_and_lists_and_is_masked(session, facade):
    rollout, access = await seeded(session, facade)
    async with official_client(facade, access) as client:
        result = await client.call_tool("act", {"do": "raise", "message": "the belt snapped"})
        assert result.isError
        assert "the belt snapped" in result.content[0].text
        with pytest.raises(McpError, match="the belt snapped"):
            await client.list_tools()
    verdict = await rollout.verify()
    assert (verdict["mask_sample"], verdict["failure_kind"]) == (True, Kind.ENVIRONMENT_ERROR)


@pytest.mark.parametrize(
    ("method", "code"),
    [("no/such", METHOD_NOT_FOUND), ("resources/list", METHOD_NOT_FOUND), ("tools/call", INVALID_PARAMS)],
)
async def test_an_unknown_method_is_told_from_bad_parameters(session, facade, method, code):
    rollout, access = await seeded(session, facade)
    reply = await rollout.post(
        "mcp", {"jsonrpc": "2.0", "id": 7, "method": method}, headers=HEADERS | access["headers"]
    )
    assert (reply.status, reply.json["id"], reply.json["error"]["code"]) == (200, 7, code)


async def test_a_call_sent_again_with_its_idempotency_key_runs_once(session, facade):
    rollout, access = await seeded(session, facade)
    for key in "aab":
        await rollout.post("mcp", call("increment"), headers=HEADERS | access["headers"] | {"Idempotency-Key": key})
    assert (await rollout.verify())["reward"] == 2


async def test_a_queued_call_whose_caller_has_gone_never_runs(stack, session):
    broker = await stack.broker("--capacity=1")
    facade = await stack.facade(broker, "--mcp")
    holder, _ = await seeded(session, facade)
    await holder.call("read")
    rollout, access = await seeded(session, facade)
    body, headers = json.dumps(call("increment")), HEADERS | access["headers"]
    with contextlib.closing(http.client.HTTPConnection(facade.url.removeprefix("http://"))) as impatient:
        impatient.request("POST", "/mcp", body, headers)
        # A whole exchange with the broker, behind the call on the same stream.
        await holder.post("mcp", call("read"), headers=HEADERS | {TOKEN_HEADER: "0" * 32})
    await holder.post("mcp", call("read"), headers=HEADERS | {TOKEN_HEADER: "0" * 32})
    await holder.verify()

    assert await rollout.call("read") == "0"
    await rollout.verify()
    await until_usage(broker, held_slots=0)
    await until(lambda: len(stack.events("close")) == 2)
    assert not stack.events("increment")


TEXT = st.text(st.characters(), max_size=8) | st.just("\ud800")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
METHODS = ["initialize", "ping", "tools/list", "tools/call", "resources/list", "logging/setLevel"]
METHODS += ["notifications/initialized", "notifications/cancelled"]
PARAMETERS = st.fixed_dictionaries(
    {"name": st.just("read") | TEXT},
    optional=dict.fromkeys(["arguments", "_meta", "task", "cursor", "protocolVersion", "requestId"], VALUES),
)
REQUESTS = st.fixed_dictionaries(
    {"jsonrpc": st.just("2.0"), "id": st.integers() | TEXT, "method": st.sampled_from(METHODS), "params": PARAMETERS}
)
MESSAGES = st.fixed_dictionaries(
    {"jsonrpc": st.just("2.0")},
    optional={"method": st.sampled_from(METHODS) | TEXT} | dict.fromkeys(["id", "params", "result", "error"], VALUES),
)
BODIES = st.binary(max_size=20) | st.one_of(REQUESTS, MESSAGES, VALUES).map(lambda value: json.dumps(value).encode())
HEADER_NAMES = [*HEADERS, TOKEN_HEADER, "mcp-protocol-version", "mcp-session-id", "idempotency-key", "cookie"]
HEADER_VALUES = st.text(st.characters(min_codepoint=0x21, max_codepoint=0xFF, exclude_characters="\x7f"), max_size=12)


def nested_call(depth):
    return json.dumps(call("read", {"a": "NEST"})).replace('"NEST"', "[" * depth + "]" * depth).encode()


async def test_no_body_or_header_gives_a_500_or_a_traceback(session, facade):
    rollout, access = await seeded(session, facade)

    @settings(max_examples=400, derandomize=True, deadline=None, database=None)
    @given(BODIES, st.just({}) | st.dictionaries(st.sampled_from(HEADER_NAMES), HEADER_VALUES, max_size=2))
    @example(b"\xff", {})
    @example(b'{"jsonrpc": "2.0", "id": 1, "result": {}}', {})
    @example(b'{"jsonrpc": "2.0", "id": %s, "method": "ping"}' % (b"9" * 5000), {})
    @example(b'{"jsonrpc": "2.0", "id": %s, "method": "ping"}' % (b"9" * 100), {})
    @example(b'{"jsonrpc": "2.0", "id": "_GET_stream", "method": "ping"}', {})
    @example(nested_call(240), {})
    @example(nested_call(900), {})
    @example(nested_call(100_000), {})
    @example(b" " * (MAX_ARGUMENT_BYTES + 1), {})
    def post(body, headers):
        address = facade.url.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
            connection.request("POST", "/mcp", body, HEADERS | access["headers"] | headers)
            assert connection.getresponse().status < 500

    await asyncio.to_thread(post)
    assert not (await rollout.verify())["mask_sample"]
    assert "Traceback" not in facade.output
