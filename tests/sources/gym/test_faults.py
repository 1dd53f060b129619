"""What the Gym source makes of a server that fails."""

import asyncio

import orjson
import pytest
from aiohttp import web

from broker.episodes import MAX_OUTPUT_BYTES, Answer, BrokerError, Kind
from broker.sources import SourceFull
from broker.sources.gym.source import GymSource
from examples.ports import free_port
from tests.sources.gym.scripted import LEGACY, TYPED, failure_of, open_source


@pytest.mark.parametrize("status", [502, 503, None])
async def test_a_restart_behind_a_proxy_loses_the_episodes_that_no_call_showed_it_to(
    cleanup, server, monkeypatch, status
):
    monkeypatch.setattr("broker.sources.gym.source.WATCH_SECONDS", 0)
    episode = await (await open_source(cleanup, server.url)).start(LEGACY)
    probes = asyncio.Queue()

    async def as_a_proxy_without_a_server(request):
        probes.put_nowait(request)
        if status is None:
            request.transport.abort()
        return web.Response(status=status or 200)

    server.routes["/"] = as_a_proxy_without_a_server
    for _ in range(3):
        await probes.get()
    del server.routes["/"]
    server.answers("/verify", body=b'{"reward": 0}')
    assert (await failure_of(episode.score(Answer(request=b"{}")))).kind == Kind.LOST


async def test_a_call_whose_connection_drops_is_lost_and_not_sent_again(server, source):
    async def hang_up(request):
        request.transport.abort()
        return web.Response()

    server.routes["/tool"] = hang_up
    assert (await failure_of((await source.start(LEGACY)).call("tool", b"{}"))).kind == Kind.LOST
    assert len(server.bodies("/tool")) == 1


@pytest.mark.parametrize("status", [502, 503, 504])
async def test_a_gateways_status_never_reaches_the_model(server, source, status):
    server.answers("/tool", status=status)
    assert (await failure_of((await source.start(LEGACY)).call("tool", b"{}"))).kind == Kind.LOST


async def test_an_oversized_output_is_masked(server, source):
    server.answers("/tool", body=bytes(MAX_OUTPUT_BYTES + 1))
    assert (await failure_of((await source.start(LEGACY)).call("tool", b"{}"))).kind == Kind.TOO_LARGE


async def test_a_verify_that_fails_is_masked_with_the_servers_words(server, source):
    server.answers("/verify", status=500, text="KeyError('answer')")
    failure = (await (await source.start(LEGACY)).score(Answer(request=b"{}"))).failure
    assert failure.kind == Kind.SCORING_FAILED
    assert "KeyError('answer')" in failure.reason


@pytest.mark.parametrize("status", [429, 503])
async def test_a_busy_server_makes_the_episode_wait(server, source, status):
    server.answers("/seed_session", status=status)
    with pytest.raises(SourceFull):
        await source.start(TYPED)
    assert not server.bodies("/close_session")


async def test_an_absent_server_is_named_without_its_password():
    port = free_port()
    with pytest.raises(BrokerError, match=f"nothing listens at http://127.0.0.1:{port}") as raised:
        await GymSource(f"gym+http://user:hunter2@127.0.0.1:{port}").open()
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("address", ["gym+http://", "gym+http://127.0.0.1:port", "gym+http://127.0.0.1:1,"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(BrokerError, match="http://HOST:PORT"):
        GymSource(address)


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        ("Request was cancelled", Kind.LOST),
        ("An unknown error occurred", Kind.ENVIRONMENT_ERROR),
        ("Hit an exception in Judge___judge calling an inner server: b'overloaded'", Kind.ENVIRONMENT_ERROR),
    ],
)
async def test_a_500_of_gyms_own_masks_and_a_tool_that_repeats_its_words_does_not(server, source, said, kind):
    episode = await source.start(LEGACY)
    for status, repeated in ((200, said), (500, repr(ValueError(said)))):
        server.answers("/tool", status=status, body=orjson.dumps(repeated))
        assert said in (await episode.call("tool", b"{}")).text
    server.answers("/tool", status=500, body=orjson.dumps(said))
    failure = await failure_of(episode.call("tool", b"{}"))
    assert (failure.kind, said in failure.reason) == (kind, True)


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        ("HTTP 503 from POST /tool: overloaded", Kind.LOST),
        ("Invalid Gym MCP session token.", Kind.LOST),
        ("HTTP 500 from POST /tool: Hit an exception calling an inner server: b'no'", Kind.ENVIRONMENT_ERROR),
    ],
)
async def test_a_failure_of_gyms_own_masks_over_mcp_too(server, source, said, kind):
    def answers(text, is_error):
        result = {"tools": [], "content": [{"type": "text", "text": text}], "isError": is_error}
        server.answers("/mcp", body=orjson.dumps({"result": result}))

    server.answers("/seed_session", body=orjson.dumps({"mcp": {"url_path": "/mcp"}}))
    answers(said, False)
    episode = await source.start(LEGACY)
    assert (await episode.call("tool", b"{}")).text == said
    answers(f"HTTP 500 from POST /tool: {ValueError(said)!r}", True)
    assert (await episode.call("tool", b"{}")).is_error
    answers(said, True)
    assert (await failure_of(episode.call("tool", b"{}"))).kind == kind


async def test_a_server_that_describes_another_protocol_is_refused_at_start_up(cleanup, server):
    server.answers("/openapi.json", body=orjson.dumps({"paths": {"/reset": {"post": {"summary": "Reset"}}}}))
    with pytest.raises(BrokerError, match=f"{server.url} cannot be served: it speaks another protocol"):
        await open_source(cleanup, server.url)
