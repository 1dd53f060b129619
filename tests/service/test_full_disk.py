"""The state folder's disk fills, turns read-only or loses the folder. The broker plays on, and says so."""

import os
import resource
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from broker.episodes import Kind
from broker.workers.scratch import Scratch
from tests.stack import ROOT, Rollout, assert_masked, is_running, status, until, workers


class Disk:
    """See tests/faulty_disk/sitecustomize.py."""

    def __init__(self, stack, spare):
        self.folder = stack.folder / "disk"
        self.folder.mkdir()
        self.state = self.folder / "state"
        self.flag = f"--state-dir={self.state}"
        self.spare = spare
        path = os.pathsep.join([str(ROOT / "tests/faulty_disk"), str(ROOT)])
        self.environment = {"FAULTY_DISK": str(self.folder), "PYTHONPATH": path, "TMPDIR": str(spare)}

    def fail(self, fault):
        self.folder.with_suffix(".fault").write_text(fault)

    def mend(self):
        self.folder.with_suffix(".fault").unlink()

    def stop_journal(self, broker):
        size = (self.state / "journal.sqlite-wal").stat().st_size
        resource.prlimit(broker.pid, resource.RLIMIT_FSIZE, (size, size))


@pytest.fixture
def spare():
    """Not under pytest's own folder, whose path is too long for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
        for record in list(Path(folder).rglob("owner.json")):
            Scratch(record.parent).reap()


@pytest.fixture
def disk(spare, stack):
    return Disk(stack, spare)


async def successor_of(broker, old):
    async def successors():
        return [worker for worker in await workers(broker, "ready") if worker["id"] != old["id"]]

    [new] = await until(successors, "a new worker")
    return new


async def journal_error(broker):
    return (await status(broker))["journal_error"]


@pytest.mark.parametrize("fault", ["bytes", "inodes", "read-only"])
async def test_on_a_failing_disk_a_lost_worker_is_replaced_and_no_reward_is_wrong(stack, session, disk, fault):
    broker = await stack.broker(disk.flag, "--replay", env=disk.environment)
    facade = await stack.facade(broker)
    replayed = await Rollout(session, facade).seed()
    left_open = await Rollout(session, facade, adopts=False).seed()
    await replayed.call("increment")
    [old] = await workers(broker)

    disk.fail(fault)
    disk.stop_journal(broker)
    await left_open.call("increment")
    os.kill(old["pid"], signal.SIGKILL)
    assert await replayed.call("increment") == "2"
    assert (await replayed.verify())["reward"] == 2
    assert "Free some space" in await journal_error(broker)
    assert "Playing on without a journal" in broker.output
    assert f"a worker's files go in {disk.spare}" in broker.output

    survivor = await successor_of(broker, old)
    disk.mend()
    await broker.restart()
    assert [worker["id"] for worker in await workers(broker)] == [survivor["id"]]
    assert_masked(await left_open.verify(), Kind.LOST, "may be missing")
    assert await journal_error(broker) == ""
    broker.signal(signal.SIGINT)
    assert await broker.ended() == 0
    assert list(disk.spare.iterdir()) == []


async def test_a_broker_and_a_worker_start_on_a_disk_that_is_full_already(stack, session, disk):
    disk.fail("inodes")
    broker = await stack.broker(disk.flag, "--workers=0", env=disk.environment)
    worker = stack.worker(broker, disk.flag, env=disk.environment)
    assert "its disk is full" in await journal_error(broker)
    await until(lambda: workers(broker, "ready") if worker.popen.poll() is None else pytest.fail(worker.output))
    assert (await Rollout(session, await stack.facade(broker)).count_to(2))["reward"] == 2
    assert f"a worker's files go in {disk.spare}" in worker.output


async def test_a_journal_that_cannot_be_opened_for_lack_of_room_is_not_trusted_later(stack, session, disk):
    broker = await stack.broker(disk.flag, env=disk.environment)
    facade = await stack.facade(broker)
    left_open = await Rollout(session, facade).seed()
    await broker.kill()

    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limit[1]))  # room for a log, and none for SQLite's shared memory
    try:
        broker.start()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    await broker.listening()
    assert "Free some space" in await journal_error(broker)
    assert (await Rollout(session, facade).count_to(2))["reward"] == 2

    await broker.restart()
    assert_masked(await left_open.verify(), Kind.LOST, "may be missing")


async def test_a_state_folder_that_is_removed_costs_no_episode(stack, session, disk):
    broker = await stack.broker(disk.flag, env=disk.environment)
    facade = await stack.facade(broker)
    rollout = await Rollout(session, facade).seed()
    await rollout.call("increment")
    await broker.restart()  # a worker that was taken over is known only by its files
    [old] = await workers(broker)

    shutil.rmtree(disk.state)
    assert "was removed" in await until(lambda: journal_error(broker))
    await rollout.call("increment")
    assert (await rollout.verify())["reward"] == 2
    os.kill(old["pid"], signal.SIGKILL)
    await successor_of(broker, old)
    assert (await Rollout(session, facade).count_to(1))["reward"] == 1


async def test_a_worker_whose_source_has_no_room_for_its_files_finishes_and_is_replaced(stack, session, disk):
    broker = await stack.broker(disk.flag, "--no-journal", env=disk.environment)
    rollout = await Rollout(session, await stack.facade(broker)).seed()
    await rollout.call("increment")
    [old] = await workers(broker)
    (disk.state / "workers" / old["id"] / "files/sandboxes").mkdir()

    disk.fail("bytes")
    new = await successor_of(broker, old)
    assert "is full or cannot be written, so its worker is replaced" in broker.output
    assert list(disk.spare.glob(f"*/{new['id']}/files"))
    assert (await rollout.verify())["reward"] == 1
    await until(lambda: not is_running(old["pid"]))


async def test_a_tmpdir_that_is_too_long_for_a_socket_is_passed_over(stack):
    long = stack.folder / ("t" * 100)
    long.mkdir()
    broker = await stack.broker(env={"TMPDIR": str(long)})
    assert await workers(broker, "ready")
