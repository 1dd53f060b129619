"""The sessions that the Gym source opens and closes in the typed flow."""

import asyncio

import orjson
import pytest

from broker.episodes import Kind, Task
from tests.sources.gym.scripted import EPISODE_ID, LEGACY, TYPED, failure_of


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


async def test_a_seed_that_hands_over_a_sandbox_is_masked_and_closed(server, source):
    server.answers("/seed_session", body=orjson.dumps({"resources_session_id": "s", "sandbox_access": {"id": "box"}}))
    failure = await failure_of(source.start(TYPED))
    assert (failure.kind, "hands the agent a sandbox" in failure.reason) == (Kind.BAD_ROW, True)
    assert len(server.bodies("/close_session")) == 1
