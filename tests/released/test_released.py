"""Each released commit's own processes, taken from the repository's history, beside today's."""

import asyncio
import io
import subprocess
import tarfile

import pytest

from broker.episodes import Kind
from tests.counting import SOURCE, reward_for, row
from tests.stack import ROOT, Rollout, assert_masked, free_port, until_usage

RELEASES = ["ef02c1a"]
MAINS = {"episode-broker": "broker.cli.main", "gym-facade": "gym_facade.cli"}
LAUNCH = """
import os, {main} as command
assert command.__file__.startswith(os.getcwd()), command.__file__
command.main()
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"this test needs the repository's history: {archive.stderr.decode()}"
    folder = tmp_path_factory.mktemp(request.param).resolve()
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture
def start_released(stack, release):
    def start(command, *arguments):
        launch = LAUNCH.format(main=MAINS[command])
        return stack.start("python", "-c", launch, *arguments, cwd=release, env={"PYTHONPATH": str(release)})

    return start


@pytest.fixture
async def broker(stack):
    return await stack.broker("--workers=0", "--capacity=64")


async def test_its_facade_and_its_worker_play_against_todays_broker(stack, session, broker, start_released):
    start_released("episode-broker", "worker", f"--broker={broker.address}")
    facade = await start_released("gym-facade", "serve", f"--broker={broker.address}", "--port=0").listening()

    verdicts = await asyncio.gather(*(Rollout(session, facade, row(n % 32)).count_to(3) for n in range(1024)))
    assert [verdict["reward"] for verdict in verdicts] == [reward_for(n % 32, 3) for n in range(1024)]
    assert_masked(await Rollout(session, facade, row(99)).count_to(1), Kind.BAD_ROW, "99")

    broken, carried_over = [await Rollout(session, facade, row(5)).seed() for _ in range(2)]
    await broken.call("act", {"do": "raise"})
    await carried_over.call("increment")
    await broker.restart()
    assert await carried_over.call("increment") == "2"
    assert (await carried_over.verify())["reward"] == reward_for(5, 2)
    assert_masked(await broken.verify(), Kind.ENVIRONMENT_ERROR, "the environment broke")
    await until_usage(broker, held_slots=0)


@pytest.mark.parametrize("worker_survives", [True, False])
async def test_todays_broker_takes_over_its_journal_in_mid_play(stack, session, start_released, worker_survives):
    address = f"127.0.0.1:{free_port()}"
    serve = ["serve", SOURCE, f"--listen={address}", "--workers=0", "--capacity=1", "--replay", "--worker-timeout=3"]
    old_broker = await start_released("episode-broker", *serve).listening()
    old_worker = start_released("episode-broker", "worker", f"--broker={address}")
    facade = await stack.facade(address)
    finished = Rollout(session, facade, row(1))
    verdict = await finished.count_to(2)
    playing, queued = [await Rollout(session, facade, row(index)).seed() for index in (2, 3)]
    await playing.call("increment")

    await old_broker.kill()
    if not worker_survives:
        await old_worker.kill()
        stack.worker(address)
    broker = await stack.start("episode-broker", *serve).listening()

    assert await finished.verify() == verdict
    assert await playing.call("increment") == "2"
    assert (await playing.verify())["reward"] == reward_for(2, 2)
    assert (await queued.verify())["reward"] == reward_for(3, 0)
    await until_usage(broker, held_slots=0, masked=[])
