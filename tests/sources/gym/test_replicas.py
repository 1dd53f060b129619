"""Which of a Gym server's replicas gets an episode."""

import asyncio

import orjson
import pytest
from aiohttp import web

from broker.episodes import Task
from broker.sources import SourceFull
from examples.ports import free_port
from tests.sources.gym.scripted import LEGACY, open_source, serve


async def test_episodes_go_to_the_least_loaded_replica_and_stay_there(cleanup):
    one, other = await serve(cleanup), await serve(cleanup)
    one.answers("/where", text="one")
    other.answers("/where", text="other")
    source = await open_source(cleanup, one.url, f"gym+{other.url}")

    async def where(episodes):
        return [(await episode.call("where", b"")).text for episode in episodes]

    episodes = await asyncio.gather(*(source.start(LEGACY) for _ in range(4)))
    assert await where(episodes * 2) == ["one", "other"] * 4
    await episodes[1].close()
    assert await where([await source.start(LEGACY)]) == ["other"]


async def test_replicas_that_are_unreachable_or_full_are_passed_over(cleanup):
    full, free = await serve(cleanup), await serve(cleanup)
    full.answers("/seed_session", status=429)
    source = await open_source(cleanup, f"http://127.0.0.1:{free_port()}", full.url, free.url)
    for _ in range(3):
        await source.start(LEGACY)
    assert len(free.bodies("/seed_session")) == 3
    free.answers("/seed_session", status=502)
    with pytest.raises(SourceFull):
        await source.start(LEGACY)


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
async def test_every_worker_puts_a_group_on_the_same_replica_and_all_replicas_are_used(cleanup, in_groups, row_of):
    replicas = [await serve(cleanup) for _ in range(3)]
    for replica in replicas:
        replica.answers("/where", text=replica.url)
        if in_groups:
            says_that_it_verifies_in_groups(replica)
    urls = [replica.url for replica in replicas]
    workers = [await open_source(cleanup, *urls), await open_source(cleanup, *reversed(urls))]

    async def where(group, sibling):
        episode = await workers[sibling % 2].start(Task("", 0, row=orjson.dumps(row_of(group, sibling))))
        return (await episode.call("where", b"")).text

    places = [{await where(group, sibling) for sibling in range(4)} for group in range(60)]
    assert {len(each) for each in places} == {1}
    assert set.union(*places) == set(urls)


async def test_a_group_waits_for_its_full_replica_rather_than_be_split(cleanup):
    replicas = [await serve(cleanup), await serve(cleanup)]
    for replica in replicas:
        says_that_it_verifies_in_groups(replica)
    source = await open_source(cleanup, *(replica.url for replica in replicas))
    await source.start(LEGACY)
    [chosen] = [replica for replica in replicas if replica.posts]
    chosen.answers("/seed_session", status=429)
    with pytest.raises(SourceFull):
        await source.start(LEGACY)


async def test_statistics_come_from_a_replica_that_answers_or_else_are_a_502(cleanup, server):
    server.answers("/aggregate_metrics", status=422, text="no rows")
    source = await open_source(cleanup, f"http://127.0.0.1:{free_port()}", server.url)
    output = await source.aggregate_metrics(b"{}")
    assert (output.status, output.text) == (422, "no rows")

    async def hang_up(request):
        request.transport.abort()
        return web.Response()

    server.routes["/aggregate_metrics"] = hang_up
    assert (await source.aggregate_metrics(b"{}")).status == 502
