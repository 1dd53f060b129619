"""What reaches a Gym server, and at which path."""

import orjson
import pytest
from aiohttp import web

from broker.episodes import Kind
from tests.sources.gym.scripted import LEGACY, failure_of, open_source, serve


async def test_rows_arguments_statuses_and_content_types_pass_through_whole(server, source):
    server.answers("/tool", status=500, body=b"ValueError('no')", content_type="text/x-odd")
    output = await (await source.start(LEGACY)).call("tool", b"[ not json")
    assert [body for _, body, _ in server.posts] == [LEGACY.row, b"[ not json"]
    assert (output.text, output.status, output.is_error) == ("ValueError('no')", 500, True)
    assert output.media_type == "text/x-odd"


async def test_each_episode_keeps_its_own_cookies_and_adopts_new_ones(server, source):
    server.answers("/seed_session", headers={"Set-Cookie": "session=a/b+c==.sig; path=/; httponly"})
    first = await source.start(LEGACY)
    server.answers("/seed_session", headers={"Set-Cookie": "session=second"})
    second = await source.start(LEGACY)
    server.answers("/tool", headers={"Set-Cookie": "more=1"})
    for episode in (first, first, second):
        await episode.call("tool", b"{}")
    assert [cookies for *_, cookies in server.posts] == [
        {},
        {},
        {"session": "a/b+c==.sig"},
        {"session": "a/b+c==.sig", "more": "1"},
        {"session": "second"},
    ]


@pytest.mark.parametrize(
    "name", ["verify", "seed_session", "close_session", "mcp", "verify/", "./verify", "verify?", ""]
)
async def test_a_tool_name_never_reaches_a_reserved_route(server, source, name):
    assert (await (await source.start(LEGACY)).call(name, b"{}")).is_error
    assert [path for path, *_ in server.posts] == ["/seed_session"]


@pytest.mark.parametrize("name", ["ng-rollout/r/verify", "a/../verify", "/verify", "%76erify", "ver\tify", "verify#"])
async def test_no_spelling_of_a_path_leads_to_a_reserved_route(server, source, name):
    assert (await (await source.start(LEGACY)).call(name, b"{}")).is_error
    assert [path for path, *_ in server.posts] == ["/seed_session"]


@pytest.mark.parametrize("name", ["orders.lookup", "orders/lookup", "two words", "météo", "verify "])
async def test_a_tool_is_called_at_the_path_that_gym_would_call(server, source, name):
    server.answers(f"/{name}", text="found")
    assert (await (await source.start(LEGACY)).call(name, b"{}")).text == "found"


async def test_over_mcp_a_tool_may_have_a_routes_name(server, source):
    result = {"tools": [{"name": "verify", "inputSchema": {}}], "content": [{"type": "text", "text": "checked"}]}
    server.answers("/seed_session", body=orjson.dumps({"mcp": {"url_path": "/mcp", "headers": {"token": "t"}}}))
    server.answers("/mcp", body=orjson.dumps({"result": result}))
    assert (await (await source.start(LEGACY)).call("verify", b"{}")).text == "checked"
    assert server.bodies("/verify") == []


@pytest.mark.parametrize("target", ["/verify", "/seed_session/", "/a/../%76erify", "OTHER/tool"])
async def test_a_redirect_to_one_of_gyms_routes_or_to_another_server_masks(cleanup, server, source, target):
    other = await serve(cleanup)
    server.answers("/tool", status=307, headers={"Location": target.replace("OTHER", other.url)})
    failure = await failure_of((await source.start(LEGACY)).call("tool", b"{}"))
    assert (failure.kind, "redirects to" in failure.reason) == (Kind.ENVIRONMENT_ERROR, True)
    assert [path for path, *_ in server.posts + other.posts] == ["/seed_session", "/tool"]


async def test_a_redirect_keeps_the_password_and_stays_under_the_servers_path(cleanup, server):
    async def greet(request):
        return web.Response(text=request.headers["Authorization"])

    server.routes["/one/tool/"] = greet
    server.answers("/one/tool", status=308, headers={"Location": f"{server.url}/one/tool/"})
    server.answers("/one/stray", status=307, headers={"Location": "/one-more/tool"})
    episode = await (await open_source(cleanup, server.url.replace("//", "//a:b@") + "/one")).start(LEGACY)
    assert (await episode.call("tool", b"{}")).text == "Basic YTpi"
    assert "redirects to" in (await failure_of(episode.call("stray", b"{}"))).reason
