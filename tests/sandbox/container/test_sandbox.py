"""A sandbox has the image's files and users, nothing of the host's or a neighbour's, and leaves nothing behind.

tests/sandbox/test_hosts.py runs these again as an ordinary user.
"""

import asyncio
import os
import sys
from pathlib import Path

import aiohttp
import psutil
import pytest

from broker.sandbox.container.engine import open_engine
from broker.sandbox.container.sandbox import KEPT_OUTPUT, SandboxLost
from broker.sandbox.options import SandboxOptions
from broker.workers.scratch import Scratch, is_alive
from tests.sandbox.container.images import image_of, said
from tests.stack import ROOT, until

A_DAEMON = "setsid sleep 600 >/dev/null 2>&1 &"
ANOTHER_USERS_FILES = "useradd -m other; su other -c 'mkdir -m 700 ~/private; touch ~/private/a'"
MIRROR = b"""
import socket
listener = socket.create_server(("", 9))
while True:
    with listener.accept()[0] as call, call.makefile("rb") as sent:
        call.sendall(sent.read()[::-1])
"""
WORKER = f"""
import asyncio, signal, sys
from pathlib import Path
from broker.sandbox.container.engine import open_engine
from broker.sandbox.container.image import ready_image
from broker.sandbox.options import SandboxOptions

async def main(folder):
    async with open_engine(SandboxOptions(), folder) as engine:
        sandbox = await engine.start(await ready_image("debian:bookworm-slim", SandboxOptions()))
        print((await sandbox.run(["bash", "-ec", {f"{ANOTHER_USERS_FILES}; {A_DAEMON}"!r}])).status, flush=True)
        signal.pause()

asyncio.run(main(Path(sys.argv[1])))
"""


def family(name=None):
    return {
        each for each in psutil.Process().children(recursive=True) if is_alive(each) and name in (None, each.name())
    }


def layers(tmp_path):
    return [path for path in (tmp_path / "containers").iterdir() if path.is_dir()]


async def test_a_command_gives_its_status_and_the_end_of_both_its_streams(sandbox):
    assert await sandbox.run(["sh", "-c", "echo out; echo err >/dev/stderr; exit 3"]) == (3, b"out\nerr\n")
    assert await sandbox.run(["sh", "-c", "kill -9 $$"]) == (-9, b"")
    assert await sandbox.run(["cat"]) == (0, b"")
    _, output = await sandbox.run(["seq", "1000000"])
    assert (len(output), output[-15:]) == (KEPT_OUTPUT, b"999999\n1000000\n")


async def test_a_command_that_cannot_start_raises_why_and_the_next_one_runs(sandbox):
    with pytest.raises(FileNotFoundError, match="absent"):
        await sandbox.run(["absent"])
    with pytest.raises(FileNotFoundError, match='no user "absent"'):
        await sandbox.run(["true"], user="absent")
    with pytest.raises(OSError, match="NUL"):
        await sandbox.run(["echo", "\0"])
    with pytest.raises(OSError, match="too long"):
        await sandbox.run(["echo", "x" * 2**18])
    assert await said(sandbox, "echo é") == "é"


async def test_cancelling_a_command_ends_its_children_and_not_what_an_earlier_one_left(sandbox):
    await said(sandbox, A_DAEMON)
    [daemon] = await until(lambda: family("sleep"))
    running = asyncio.create_task(sandbox.run(["sh", "-c", "sleep 600 & sleep 600"]))
    await until(lambda: len(family("sleep")) == 3)
    running.cancel()
    await until(lambda: family("sleep") == {daemon})


async def test_it_honours_user_env_and_workdir(container_cache, engine, tmp_path):
    lines = "RUN useradd -m -u 1234 -G staff app", "ENV A='a b' B=image", "USER app", "WORKDIR /home/app/new"
    sandbox = await engine.start(await image_of(tmp_path / "context", *lines))
    script = 'echo "$(id -un) $(id -Gn) $HOME $PWD $A $B"; touch ~/mine; ! touch /etc/mine 2>/dev/null'
    assert await said(sandbox, script, variables={"B": "given"}) == "app app staff /home/app /home/app/new a b given"
    assert await said(sandbox, "stat -c %U ~app/mine; id -u; pwd", user="root", folder="/etc") == "app\n0\n/etc"
    assert await said(sandbox, "id -u; id -G; echo $HOME", user="77:staff") == "77\n50\n/"


async def test_root_can_add_users_and_they_cannot_read_each_others_files(sandbox):
    await said(sandbox, f"{ANOTHER_USERS_FILES}; useradd third; touch /given; chown third /given")
    assert await said(sandbox, "ls ~other/private; stat -c %U /given") == "a\nthird"
    assert b"Permission denied" in (await sandbox.run(["ls", "/home/other/private"], user="third")).output


async def test_what_a_later_layer_removed_is_gone(container_cache, engine, tmp_path):
    lines = "RUN mkdir /a && touch /a/old /b", "RUN rm -r /a /b && mkdir /a && touch /a/new"
    sandbox = await engine.start(await image_of(tmp_path / "context", *lines))
    assert await said(sandbox, "ls /a; test ! -e /b") == "new"


async def test_it_sees_none_of_the_hosts_files_variables_or_processes(debian, tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "secret")
    async with open_engine(SandboxOptions(), tmp_path) as engine:
        sandbox = await engine.start(debian)
        await said(sandbox, f"test ! -e {tmp_path}; test ! -e {ROOT}/pyproject.toml")
        _, variables = await sandbox.run(["env"])
        assert {line.partition("=")[0] for line in variables.decode().split()} == {"HOME", "PATH", "PYTHONHASHSEED"}
        assert await said(sandbox, "cd /proc; set -- [0-9]*; echo $#; hostname") == "2\nsandbox"
        assert await said(sandbox, "exec ls /proc/self/fd") == "0\n1\n2\n3"


@pytest.mark.parametrize(
    "attempt",
    [
        "mount -t tmpfs none /mnt",
        "umount /dev/shm",
        "unshare --user true",
        "mknod /disk b 8 0",
        "echo x >/dev/file",
        "cat /proc/1/environ",
        "hostname other",
    ],
)
async def test_its_root_has_no_power_over_the_sandbox_itself(sandbox, attempt):
    status, output = await sandbox.run(["bash", "-c", attempt])
    assert status not in (0, 127), output


async def test_neighbours_share_no_file_or_port_and_the_image_never_changes(engine, debian):
    sandboxes = await asyncio.gather(*(engine.start(debian) for _ in range(8)))
    async with aiohttp.ClientSession() as client:
        for number, sandbox in enumerate(sandboxes):
            await said(sandbox, f"rm /etc/debian_version; echo {number} >/dev/shm/n; cp /dev/shm/n /n")
            await said(sandbox, "setsid python -m http.server 80 >/dev/null 2>&1 &")
        for number, sandbox in enumerate(sandboxes):
            assert await sandbox.until_listening(80, asyncio.Event())
            async with client.get(f"http://{sandbox.reach(80)}/n") as reply:
                assert await reply.text() == f"{number}\n"
    await said(await engine.start(debian), "test -e /etc/debian_version; test ! -e /n; test ! -e /dev/shm/n")


async def test_a_port_carries_much_data_both_ways_and_an_end_in_one_direction(sandbox):
    await sandbox.write("/echo.py", MIRROR)
    await said(sandbox, "setsid python /echo.py >/dev/null 2>&1 &")
    await sandbox.until_listening(9, asyncio.Event())
    sent = os.urandom(8 << 20)
    reader, writer = await asyncio.open_connection(*sandbox.reach(9).split(":"))
    writer.write(sent)
    writer.write_eof()
    assert await reader.read() == sent[::-1]
    writer.close()


async def test_files_are_written_and_read_and_a_link_leads_only_to_the_sandboxs_own(sandbox, tmp_path):
    (tmp_path / "token").write_text("secret")
    await sandbox.write("new/folder/a", b"\0\xff")
    assert await said(sandbox, "od -An -tx1 /new/folder/a") == "00 ff"
    await said(sandbox, f"mkdir -p {tmp_path}; ln -s {tmp_path}/token /link; mkfifo /pipe")
    with pytest.raises(FileNotFoundError):
        await sandbox.read("/link")
    await sandbox.write("/link", b"mine")
    assert (await sandbox.read(f"{tmp_path}/token"), (tmp_path / "token").read_text()) == (b"mine", "secret")
    for path in ("/pipe", "/dev/zero", "/etc", "/proc/self/environ", "/proc/self/exe", "/proc/self/fd/1"):
        with pytest.raises(OSError):
            await sandbox.read(path)


@pytest.mark.parametrize("harm", ["kill -9 -1 1", "rm -rf /usr/lib/python3* /etc/passwd /etc/group"])
async def test_it_outlives_whatever_its_root_does(sandbox, harm):
    await said(sandbox, A_DAEMON)
    await sandbox.run(["bash", "-c", f'[ "$(hostname)" = sandbox ] && [ -e /dev/init ] && {harm}'])
    assert await said(sandbox, "echo alive") == "alive"


async def test_closing_leaves_no_process_file_or_descriptor(engine, debian, tmp_path):
    await (await engine.start(debian)).close()
    descriptors = psutil.Process().num_fds()
    async with await engine.start(debian) as sandbox:
        deep = "import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')"
        await said(sandbox, f'{ANOTHER_USERS_FILES}; python -c "{deep}"; chmod 0 /d; {A_DAEMON}')
        sandbox.reach(80)
        running = asyncio.create_task(sandbox.run(["sleep", "600"]))
        await until(lambda: len(family("sleep")) == 2)
        assert family("init")
    for late in (running, sandbox.run(["true"]), sandbox.read("/etc/passwd")):
        with pytest.raises(SandboxLost):
            await late
    assert (family("init"), family("sleep"), layers(tmp_path)) == (set(), set(), [])
    assert psutil.Process().num_fds() <= descriptors


async def test_a_start_that_is_cancelled_at_any_point_leaves_nothing(engine, debian, tmp_path):
    await (await engine.start(debian)).close()
    processes, descriptors = family(), psutil.Process().num_fds()
    for milliseconds in range(60):
        starting = asyncio.create_task(engine.start(debian))
        await asyncio.wait([starting], timeout=milliseconds / 2000)
        starting.cancel()
        await asyncio.wait([starting])
        if not starting.cancelled():
            await starting.result().close()
    await until(lambda: family() <= processes and psutil.Process().num_fds() <= descriptors and not layers(tmp_path))


@pytest.mark.parametrize("victim", range(4), ids=["launch", "process 1", "watcher", "engine"])
async def test_when_a_helper_is_killed_its_sandboxes_are_lost_and_the_next_one_starts(engine, debian, tmp_path, victim):
    sandbox = await engine.start(debian)
    running = asyncio.create_task(sandbox.run(["sleep", "600"]))
    [sleeper] = await until(lambda: family("sleep"))
    serving, first, launch = sleeper.parents()[:3]
    [watcher] = [each for each in first.children() if each != serving and each.name() == serving.name()]
    [launch, first, watcher, serving][victim].kill()
    with pytest.raises(SandboxLost):
        await running
    await until(lambda: not is_alive(launch))
    assert await said(await engine.start(debian), "echo alive") == "alive"
    assert len(layers(tmp_path)) == 1


async def test_all_of_it_is_gone_after_kill_9_of_its_worker(debian, tmp_path):
    scratch = Scratch.make(tmp_path, "0123456789ab", "")
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-c", WORKER, scratch.files, cwd=ROOT, stdout=asyncio.subprocess.PIPE
    )
    assert await worker.stdout.readline() == b"0\n"
    started = psutil.Process(worker.pid).children(recursive=True)
    assert len(started) > 4, "the engine's processes, and the sandbox's"
    worker.kill()
    await worker.wait()
    await until(lambda: not any(map(is_alive, started)))
    assert str(tmp_path) not in Path("/proc/mounts").read_text()
    scratch.reap()
    assert not scratch.folder.exists()
