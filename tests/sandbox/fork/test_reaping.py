"""Nothing of an episode outlasts it, however it or its template or its worker ends."""

import asyncio
import os
import socket
import sys
from pathlib import Path

import aiohttp
import psutil
import pytest

from broker.sandbox.fork.template import ServerFailed, open_template
from broker.workers.cleanup.descendants import is_tagged, tagging
from broker.workers.scratch import is_alive
from tests.sandbox.fork.images import ask, make_image, start_many
from tests.stack import ROOT, until

START_A_DAEMON = "subprocess.call('setsid sleep 600 &', shell=True)"
WORKER = f"""
import asyncio, os, signal, sys
from pathlib import Path
from broker.sandbox.fork.template import open_template
from tests.sandbox.fork.images import ask, make_image

async def main(folder):
    async with open_template(make_image(folder), {{}}, folder) as template:
        await ask(await template.start(), {START_A_DAEMON!r})
        fork = os.fork()  # which keeps the template's socket open
        if fork:
            print(fork, flush=True)
        signal.pause()

asyncio.run(main(Path(sys.argv[1])))
"""


HELD_AT_A_GATE = """
import os, threading
if threading.active_count() == 1:  # the trial, which has a second, is let through
    os.mkfifo("/tmp/gate")
    exec(open("/tmp/gate").read())
"""


async def held_server():
    """Its process, and the pipe on which it waits for a line to run before it listens."""

    def found():
        gates = {each: Path(f"/proc/{each.pid}/root/tmp/gate") for each in psutil.Process().children(recursive=True)}
        return [(process, gate) for process, gate in gates.items() if os.path.exists(gate)]

    [held] = await until(found)
    return held


async def release(line):
    _, gate = await held_server()
    gate.write_text(line)


@pytest.fixture
async def template(tmp_path):
    async with open_template(make_image(tmp_path), {}, tmp_path) as opened:
        yield opened


@pytest.fixture
async def gated(tmp_path):
    async with open_template(make_image(tmp_path, HELD_AT_A_GATE), {}, tmp_path) as opened:
        yield opened


async def family_with_a_daemon(server):
    await ask(server, START_A_DAEMON)
    process = psutil.Process(server.pid)
    [daemon] = process.children(recursive=True)
    return [process, daemon]


def holdings():
    this = psutil.Process()
    return this.num_fds(), len(this.children(recursive=True))


async def test_stop_returns_when_the_server_and_its_daemon_are_gone_and_leaves_other_episodes(template):
    first, second = await start_many(template, 2)
    family = await family_with_a_daemon(first)
    await asyncio.gather(first.stop(), first.stop())
    assert not any(process.is_running() for process in family)
    await first.stop()
    assert await ask(second, "1 + 1") == 2


async def test_a_stop_that_is_cancelled_still_releases_everything(template):
    before = holdings()
    server = await template.start()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await server.stop()
    await until(lambda: holdings() == before)


async def test_a_start_that_is_cancelled_leaves_nothing(gated):
    template = gated
    before = holdings()
    starting = asyncio.create_task(template.start())
    await held_server()
    starting.cancel()
    await asyncio.wait([starting])
    assert holdings() == before


async def test_a_server_that_ends_as_it_starts_fails_with_its_last_output_and_leaves_nothing(gated):
    template = gated
    before = holdings()
    starting = asyncio.create_task(template.start())
    await release("print('x' * 10**6); print('no database'); exit(3)")
    with pytest.raises(ServerFailed, match=r"status 3: .* no database$") as failed:
        await starting
    assert len(str(failed.value)) < 5000
    assert holdings() == before


async def test_the_port_of_a_server_that_died_is_nobody_elses_until_it_is_stopped(template):
    server = await template.start()
    address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
    family = await family_with_a_daemon(server)
    family[0].kill()
    await until(lambda: not any(map(is_alive, family)))
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(address)
    with pytest.raises(aiohttp.ClientConnectionError):
        await ask(server, "1 + 1")
    await server.stop()


@pytest.mark.parametrize("ancestor", [0, 1, 2], ids=["forker", "process 1", "launch"])
async def test_a_template_that_is_killed_takes_its_episodes_and_is_started_again(template, ancestor):
    server = await template.start()
    family = await family_with_a_daemon(server)
    family[0].parents()[ancestor].kill()
    await until(lambda: not any(map(is_alive, family)))
    await server.stop()
    assert [await ask(later, "1 + 1") for later in await start_many(template, 2)] == [2, 2]


async def test_a_start_during_which_the_template_dies_goes_to_the_next_template(gated):
    template = gated
    starting = asyncio.create_task(template.start())
    forked, _ = await held_server()
    forked.parent().kill()
    await until(lambda: not is_alive(forked))
    await release("")
    assert await ask(await starting, "1 + 1") == 2


async def test_leaving_the_template_ends_every_episode_and_starts_no_more(tmp_path):
    before = holdings()
    async with open_template(make_image(tmp_path), {}, tmp_path) as template:
        server = await template.start()
        family = await family_with_a_daemon(server)
    assert not any(process.is_running() for process in family)
    with pytest.raises(ServerFailed, match="closed"):
        await template.start()
    assert holdings() == before


async def test_everything_ends_when_the_worker_is_killed(tmp_path):
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-c", WORKER, tmp_path, cwd=ROOT, stdout=asyncio.subprocess.PIPE
    )
    fork = psutil.Process(int(await worker.stdout.readline()))
    try:
        started = set(psutil.Process(worker.pid).children(recursive=True)) - {fork}
        assert len(started) == 5
        worker.kill()
        await until(lambda: not any(map(is_alive, started)))
    finally:
        fork.kill()
        await worker.wait()


async def test_an_episodes_processes_carry_their_workers_tag(tmp_path):
    with tagging("0123456789ab"):
        async with open_template(make_image(tmp_path), {}, tmp_path) as template:
            family = await family_with_a_daemon(await template.start())
            assert all(is_tagged(process, "0123456789ab") for process in family)
