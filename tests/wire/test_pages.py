from dataclasses import replace

import grpc
import pytest

from broker.episodes import MIB, Catalog, Task
from broker.wire import broker_pb2 as pb
from broker.wire import pages
from broker.wire.broker_pb2_grpc import BrokerServiceStub
from tests import counting, library
from tests.core.model.world import ready_world

TASK = Task("train", 0)
CATALOG = Catalog([TASK], whole_rows=True)


@pytest.mark.parametrize("change", [{"in_groups": True}, {"tasks": []}, {"tasks": [replace(TASK, digest="other")]}])
async def test_catalogs_that_differ_have_different_digests(change):
    assert await pages.digest_of(replace(CATALOG, **change)) != await pages.digest_of(CATALOG)


async def test_workers_agree_on_a_task_whichever_lane_each_plays_it_in():
    in_a_lane = replace(CATALOG, tasks=[replace(TASK, lane="the episode API")])
    assert await pages.digest_of(in_a_lane) == await pages.digest_of(CATALOG)


@pytest.mark.parametrize("hashes", [("", "ours"), ("ours", "")])
def test_a_worker_that_gives_no_hash_is_taken_and_does_not_let_another_catalog_in(hashes):
    world = ready_world()
    served = world.core.bundles.named("")
    readies = [pb.Ready(digest=served.version.digest, catalog_hash=each) for each in (*hashes, "another")]
    assert [served.accept_copy(ready, None) is not None for ready in readies] == [True, True, False]


async def test_a_client_that_asks_for_no_pages_is_sent_a_catalog_whole_unless_it_is_too_large(stack):
    sources = [f"small={counting.SOURCE}", f"large={library.SOURCE}"]
    broker = await stack.broker(*sources, source=None, env=library.sized(65, MIB))
    async with grpc.aio.insecure_channel(broker.address) as channel:
        describe = BrokerServiceStub(channel).Describe
        assert len((await describe(pb.DescribeRequest(bundle="small"))).catalog.tasks) == counting.TASKS + 4
        with pytest.raises(grpc.aio.AioRpcError, match="in pages"):
            await describe(pb.DescribeRequest(bundle="large"))
