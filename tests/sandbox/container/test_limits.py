"""A sandbox that passes a limit loses a process, and lives on. Each hog here stops by itself at a harmless size.

tests/sandbox/test_hosts.py runs these again as an ordinary user.
"""

import asyncio

import pytest

from broker.episodes import MIB
from broker.sandbox.options import Limits
from tests.sandbox.container.images import said
from tests.stack import until

SMALL = Limits(sandbox_memory=64, sandbox_disk=32, sandbox_processes=16)
HOLD = "import mmap, os, signal, sys\n{}\nprint(flush=True)\nsignal.pause()"
SPAWN = """
import os, signal
children = 0
try:
    while children < 200:
        os.fork() or signal.pause()
        children += 1
except BlockingIOError:
    print(children)
"""


@pytest.fixture
async def small(engine, debian):
    return await engine.start(debian, SMALL)


def python(code):
    return ["python", "-c", code]


@pytest.mark.parametrize(
    "hog",
    [
        "held = b'x' * (200 << 20)",
        "shared = mmap.mmap(-1, 200 << 20); [shared.write(b'x' * 4096) for _ in range(51200)]",
    ],
    ids=["private", "shared"],
)
async def test_past_its_memory_it_loses_its_largest_process_and_no_other(small, hog):
    await said(small, "setsid sleep 600 >/dev/null 2>&1 & echo $! >/small")
    assert (await small.run(python(HOLD.format(hog)))).status == -9
    assert (small.take_limit_passed(), small.take_limit_passed()) == ("its limit of 64 MiB of memory", "")
    await said(small, "kill -0 $(cat /small)")


async def test_memory_is_that_of_all_its_processes_together(small):
    hogs = [asyncio.create_task(small.run(python(HOLD.format("held = b'x' * (40 << 20)")))) for _ in range(2)]
    [killed], [alive] = await asyncio.wait(hogs, return_when=asyncio.FIRST_COMPLETED)
    assert killed.result().status == -9
    alive.cancel()


async def test_pages_that_forks_share_count_once_and_usage_shows_them(engine, small):
    forks = "held = b'x' * (30 << 20)\nfor _ in range(3): os.fork()"
    running = asyncio.create_task(small.run(python(HOLD.format(forks))))
    await until(lambda: engine.usage().get("processes") == 8 or running.done())
    assert not running.done()
    assert 30 * MIB < engine.usage()["most_memory"] < 64 * MIB
    running.cancel()


async def test_no_one_file_can_pass_its_disk_and_none_is_reserved_at_once(small):
    status, _ = await small.run(["dd", "if=/dev/zero", "of=/big", "bs=1M", "count=64"])
    assert status < 0
    assert int(await said(small, "stat -c %s /big")) <= 32 * MIB
    assert b"not supported" in (await small.run(["fallocate", "-l", "1M", "/reserved"])).output


async def test_past_its_disk_it_loses_the_writer_and_can_then_make_room(engine, small):
    await said(small, "setsid sleep 600 >/dev/null 2>&1 & echo $! >/small")
    hog = (
        "for number in range(200): open(f'/tmp/{number}', 'wb').write(b'x' * (4 << 20)); __import__('time').sleep(0.02)"
    )
    assert (await small.run(python(HOLD.format(hog)))).status == -9
    assert small.take_limit_passed() == "its limit of 32 MiB of disk"
    await until(lambda: engine.usage()["disk"] > 32 * MIB)
    await said(small, "rm /tmp/*; kill -0 $(cat /small)")
    await until(lambda: engine.usage()["disk"] < MIB)


async def test_its_processes_are_counted_apart_from_its_neighbours_and_a_new_command_still_starts(engine, debian):
    for sandbox in [await engine.start(debian, SMALL) for _ in range(3)]:
        assert await sandbox.run(python(SPAWN)) == (0, b"15\n")
        assert (await sandbox.run(["true"])).status == 0
