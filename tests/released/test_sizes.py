"""Released peers know neither pieces nor pages."""

import shutil

import grpc
import pytest

from broker.client import Client
from broker.episodes import MIB
from broker.wire import broker_pb2 as pb
from broker.wire.broker_pb2_grpc import BrokerServiceStub
from tests import counting, library
from tests.releases import RELEASES, Release
from tests.stack import Rollout, free_port, until, workers


@pytest.fixture(params=RELEASES)
def release(request, stack):
    return Release(request.param, stack.folder / "released")


@pytest.mark.parametrize("released", ["broker", "its peers"])
async def test_large_frames_and_catalogs_pass_between_releases(stack, session, release, released):
    def start(is_released, *command):
        return release.start(stack, *command) if is_released else stack.start(*command)

    address = f"127.0.0.1:{free_port()}"
    serve = ["episode-broker", "serve", counting.SOURCE, f"--listen={address}", "--workers=0"]
    broker = await start(released == "broker", *serve).listening()
    start(released != "broker", "episode-broker", "worker", f"--broker={address}")
    facade = await start(released != "broker", "gym-facade", "serve", f"--broker={address}", "--port=0").listening()

    rollout = await Rollout(session, facade).seed()
    assert await rollout.call("act", {"do": "echo", "text": "x" * MIB, "times": 2}) == "x" * 2 * MIB
    assert len((await Client(address).describe())[1].tasks) == counting.TASKS + 4

    start(released == "broker", "episode-broker", "worker", f"--broker={address}")

    async def both_are_ready():
        return len(await workers(broker, "ready")) == 2

    await until(both_are_ready, "a worker of the other release, whose catalog must have the same hash")


async def test_a_released_client_is_sent_a_catalog_whole_or_told_to_upgrade(stack):
    sources = [f"small={counting.SOURCE}", f"large={library.SOURCE}"]
    broker = await stack.broker(*sources, source=None, env=library.sized(65, MIB))
    async with grpc.aio.insecure_channel(broker.address) as channel:
        describe = BrokerServiceStub(channel).Describe
        assert len((await describe(pb.DescribeRequest(bundle="small"))).catalog.tasks) == counting.TASKS + 4
        with pytest.raises(grpc.aio.AioRpcError, match="Upgrade this client"):
            await describe(pb.DescribeRequest(bundle="large"))


async def test_a_worker_refuses_to_send_a_released_broker_more_tasks_than_it_takes(stack, release):
    shutil.copy(library.__file__, release.folder / "tests")
    serve = ["serve", library.SOURCE, "--listen=127.0.0.1:0", "--workers=0"]
    broker = await release.start(stack, "episode-broker", *serve).listening()
    worker = stack.worker(broker, env=library.sized(65, MIB))
    assert await worker.ended() == 1
    assert "Upgrade the broker" in worker.output
