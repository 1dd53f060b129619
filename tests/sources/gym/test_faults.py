"""The Gym source against servers that answer as each test tells them to."""

import asyncio
import contextlib

import orjson
import pytest
from aiohttp import web

from broker.episodes import MAX_OUTPUT_BYTES, Answer, BrokerError, EpisodeFailed, Kind, Task
from broker.sources import SourceFull
from broker.sources.gym.source import GymSource
from tests.upstreams import free_port

LEGACY = Task("", 0, row=b'{ "question":  1 }')
EPISODE_ID = {"rollout_id": "r", "attempt": 0}
TYPED = Task("", 0, row=orjson.dumps({"resources_session_id": "s", "episode_id": EPISODE_ID, "task_data": {}}))


class Scripted:
    def __init__(self):
        self.routes = {}
        self.posts = []

    def answers(self, path, **response):
        async def handle(request):
            return web.Response(**response)

        self.routes[path] = handle

    def bodies(self, path):
        return [body for each, body, _ in self.posts if each == path]

    async def handle(self, request):
        if request.method == "POST":
            self.posts.append((request.path, await request.read(), dict(request.cookies)))
        return await self.routes[request.path](request) if request.path in self.routes else web.json_response({})


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


async def serve(stack):
    server = Scripted()
    runner = web.ServerRunner(web.Server(server.handle, handler_cancellation=True))
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    return server


async def open_source(stack, *urls):
    source = GymSource("gym+" + ",".join(urls))
    await source.open()
    stack.push_async_callback(source.close)
    return source


@pytest.fixture
async def server(stack):
    return await serve(stack)


@pytest.fixture
async def source(stack, server):
    return await open_source(stack, server.url)


async def failure_of(operation):
    with pytest.raises(EpisodeFailed) as raised:
        await operation
    return raised.value.failure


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
async def test_a_redirect_to_one_of_gyms_routes_or_to_another_server_masks(stack, server, source, target):
    other = await serve(stack)
    server.answers("/tool", status=307, headers={"Location": target.replace("OTHER", other.url)})
    failure = await failure_of((await source.start(LEGACY)).call("tool", b"{}"))
    assert (failure.kind, "redirects to" in failure.reason) == (Kind.ENVIRONMENT_ERROR, True)
    assert [path for path, *_ in server.posts + other.posts] == ["/seed_session", "/tool"]


async def test_a_redirect_keeps_the_password_and_stays_under_the_servers_path(stack, server):
    async def greet(request):
        return web.Response(text=request.headers["Authorization"])

    server.routes["/one/tool/"] = greet
    server.answers("/one/tool", status=308, headers={"Location": f"{server.url}/one/tool/"})
    server.answers("/one/stray", status=307, headers={"Location": "/one-more/tool"})
    episode = await (await open_source(stack, server.url.replace("//", "//a:b@") + "/one")).start(LEGACY)
    assert (await episode.call("tool", b"{}")).text == "Basic YTpi"
    assert "redirects to" in (await failure_of(episode.call("stray", b"{}"))).reason


@pytest.mark.parametrize("status", [502, 503, None])
async def test_a_restart_behind_a_proxy_loses_the_episodes_that_no_call_showed_it_to(
    stack, server, monkeypatch, status
):
    monkeypatch.setattr("broker.sources.gym.source.WATCH_SECONDS", 0)
    episode = await (await open_source(stack, server.url)).start(LEGACY)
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


async def test_each_start_of_a_typed_seed_opens_and_closes_a_session_of_its_own(server, source):
    server.answers("/seed_session", text='{"resources_session_id": "s"}')
    for task in (TYPED, TYPED, LEGACY):
        await (await source.start(task)).close()
    ids = [orjson.loads(body)["resources_session_id"] for body in server.bodies("/seed_session")[:2]]
    assert ids[0] != ids[1]
    closed = [orjson.loads(body) for body in server.bodies("/close_session")]
    assert closed == [{"resources_session_id": each, "episode_id": EPISODE_ID} for each in ids]


async def test_a_server_that_took_a_typed_seed_for_a_row_is_seeded_afresh_with_the_tasks_fields(server, source):
    server.answers("/seed_session", text="{}", headers={"Set-Cookie": "session=defaults"})
    seed = orjson.loads(TYPED.row) | {"task_data": {"question": 1}}
    await (await source.start(Task("", 0, row=orjson.dumps(seed)))).close()
    assert server.posts[1:] == [("/seed_session", b'{"question":1}', {})]


async def test_a_typed_server_that_refuses_the_tasks_fields_is_not_asked_again(server, source):
    detail = [{"type": "missing", "loc": ["body", "task_data", "answer"]}]
    server.answers("/seed_session", status=422, body=orjson.dumps({"detail": detail}))
    seed = orjson.loads(TYPED.row) | {"task_data": {"question": 1}}
    assert (await failure_of(source.start(Task("", 0, row=orjson.dumps(seed))))).kind == Kind.BAD_ROW
    assert len(server.bodies("/seed_session")) == 1


async def test_a_cancelled_typed_seed_is_closed(server, source):
    arrived = asyncio.Event()

    async def never(request):
        arrived.set()
        await asyncio.Future()

    server.routes["/seed_session"] = never
    starting = asyncio.create_task(source.start(TYPED))
    await arrived.wait()
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert len(server.bodies("/close_session")) == 1


async def test_episodes_go_to_the_least_loaded_replica_and_stay_there(stack):
    one, other = await serve(stack), await serve(stack)
    one.answers("/where", text="one")
    other.answers("/where", text="other")
    source = await open_source(stack, one.url, f"gym+{other.url}")

    async def where(episodes):
        return [(await episode.call("where", b"")).text for episode in episodes]

    episodes = await asyncio.gather(*(source.start(LEGACY) for _ in range(4)))
    assert await where(episodes * 2) == ["one", "other"] * 4
    await episodes[1].close()
    assert await where([await source.start(LEGACY)]) == ["other"]


async def test_replicas_that_are_unreachable_or_full_are_passed_over(stack):
    full, free = await serve(stack), await serve(stack)
    full.answers("/seed_session", status=429)
    source = await open_source(stack, f"http://127.0.0.1:{free_port()}", full.url, free.url)
    for _ in range(3):
        await source.start(LEGACY)
    assert len(free.bodies("/seed_session")) == 3
    free.answers("/seed_session", status=502)
    with pytest.raises(SourceFull):
        await source.start(LEGACY)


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


async def test_a_server_that_describes_another_protocol_is_refused_at_start_up(stack, server):
    server.answers("/openapi.json", body=orjson.dumps({"paths": {"/reset": {"post": {"summary": "Reset"}}}}))
    with pytest.raises(BrokerError, match=f"{server.url} cannot be served: it speaks another protocol"):
        await open_source(stack, server.url)


async def test_a_seed_that_hands_over_a_sandbox_is_masked_and_closed(server, source):
    server.answers("/seed_session", body=orjson.dumps({"resources_session_id": "s", "sandbox_access": {"id": "box"}}))
    failure = await failure_of(source.start(TYPED))
    assert (failure.kind, "hands the agent a sandbox" in failure.reason) == (Kind.BAD_ROW, True)
    assert len(server.bodies("/close_session")) == 1


def says_that_it_verifies_in_groups(server):
    body = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/Verify"}}}}
    schemas = {"Verify": {"properties": {"_ng_group_id": {}, "response": {}}}}
    openapi = {"paths": {"/verify": {"post": {"requestBody": body}}}, "components": {"schemas": schemas}}
    server.answers("/openapi.json", body=orjson.dumps(openapi))


@pytest.mark.parametrize(
    ("in_groups", "row_of"),
    [
        (False, lambda group, sibling: {"_ng_group_id": f"g{group}", "_ng_task_index": sibling}),
        (False, lambda group, sibling: {"_ng_task_index": group, "_ng_group_id": None, "_ng_rollout_index": sibling}),
        (True, lambda group, sibling: {"responses_create_params": {"input": f"q{group}"}, "sibling": sibling}),
    ],
)
async def test_every_worker_puts_a_group_on_the_same_replica_and_all_replicas_are_used(stack, in_groups, row_of):
    replicas = [await serve(stack) for _ in range(3)]
    for replica in replicas:
        replica.answers("/where", text=replica.url)
        if in_groups:
            says_that_it_verifies_in_groups(replica)
    urls = [replica.url for replica in replicas]
    workers = [await open_source(stack, *urls), await open_source(stack, *reversed(urls))]

    async def where(group, sibling):
        episode = await workers[sibling % 2].start(Task("", 0, row=orjson.dumps(row_of(group, sibling))))
        return (await episode.call("where", b"")).text

    places = [{await where(group, sibling) for sibling in range(4)} for group in range(60)]
    assert {len(each) for each in places} == {1}
    assert set.union(*places) == set(urls)


async def test_a_group_waits_for_its_full_replica_rather_than_be_split(stack):
    replicas = [await serve(stack), await serve(stack)]
    for replica in replicas:
        says_that_it_verifies_in_groups(replica)
    source = await open_source(stack, *(replica.url for replica in replicas))
    await source.start(LEGACY)
    [chosen] = [replica for replica in replicas if replica.posts]
    chosen.answers("/seed_session", status=429)
    with pytest.raises(SourceFull):
        await source.start(LEGACY)


async def test_statistics_come_from_a_replica_that_answers_or_else_are_a_502(stack, server):
    server.answers("/aggregate_metrics", status=422, text="no rows")
    source = await open_source(stack, f"http://127.0.0.1:{free_port()}", server.url)
    output = await source.aggregate_metrics(b"{}")
    assert (output.status, output.text) == (422, "no rows")

    async def hang_up(request):
        request.transport.abort()
        return web.Response()

    server.routes["/aggregate_metrics"] = hang_up
    assert (await source.aggregate_metrics(b"{}")).status == 502
