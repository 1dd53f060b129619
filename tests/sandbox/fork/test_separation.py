"""Episodes share nothing with each other or with the worker, whether they are forks or start afresh."""

import asyncio
import os
import pwd
import subprocess
import sys
import tempfile

import psutil
import pytest

from broker.sandbox.fork.template import open_template
from tests.sandbox.fork.images import ask, make_image, start_many
from tests.stack import ROOT, until

PLAY_TWO = """
import asyncio, sys
from pathlib import Path
from broker.episodes import BrokerError
from broker.sandbox.fork.template import open_template
from tests.sandbox.fork.images import ask, make_image, start_many

async def main(folder):
    async with open_template(make_image(folder), {}, folder) as template:
        first, second = await start_many(template, 2)
        await ask(first, "Path('note').write_text('mine')")
        print([await ask(server, "os.path.exists('note')") for server in (first, second)])

try:
    asyncio.run(main(Path(sys.argv[1])))
except BrokerError as error:
    print(error)
"""
IN_A_NAMESPACE_THAT_ALLOWS_NO_MORE = """
import os, pathlib
from broker.sandbox.linux import kernel
user = os.geteuid()
kernel.unshare(kernel.NEW_USERS)
pathlib.Path("/proc/self/uid_map").write_text(f"0 {user} 1")
pathlib.Path("/proc/sys/user/max_user_namespaces").write_text("0")
"""


@pytest.fixture(params=[False, True], ids=["forked", "afresh"])
async def template(request, tmp_path, monkeypatch):
    monkeypatch.setenv("EPISODE_BROKER_TOKEN", "secret")
    files = {"app/data/seed.txt": "seed", "usr/share/mine/a.txt": "a"}
    before = "import os\nos.environ['HOME'] = '/app'\n" if request.param else ""  # which a library might have read
    image = make_image(tmp_path, before, files=files, variables={"A": "image", "B": "image"})
    async with open_template(image, {"B": "given"}, tmp_path) as opened:
        assert bool(opened.afresh) == request.param
        yield opened


async def output_of(code, folder, through=(), **options):
    process = await asyncio.create_subprocess_exec(
        *through, sys.executable, "-c", code, folder, cwd=ROOT, stdout=asyncio.subprocess.PIPE, **options
    )
    output, _ = await process.communicate()
    return output.decode().strip()


async def test_64_episodes_that_write_one_fixed_path_each_read_their_own(tmp_path):
    async with open_template(make_image(tmp_path), {}, tmp_path) as template:
        servers = await start_many(template, 64)
        for number, server in enumerate(servers):
            await ask(server, f"Path('/tmp/state').write_text('{number}')")
        read = [await ask(server, "int(Path('/tmp/state').read_text())") for server in servers]
    assert read == list(range(64))


async def test_what_an_episode_writes_or_removes_is_seen_by_no_other(template, tmp_path):
    first, second = await start_many(template, 2)
    name = tmp_path.name
    paths = [f"{folder}/{name}" for folder in ("/tmp", "/var/tmp", "/dev/shm", "/root", "/app", "")]
    await ask(first, f"[Path(path).write_text('x') for path in {paths}]")
    await ask(first, "subprocess.check_call('rm -r data && mkdir data', shell=True)")
    look = f"[list(filter(os.path.exists, {paths})), os.listdir('data')]"
    assert await ask(first, look) == [paths, []]
    assert await ask(second, look) == [[], ["seed.txt"]]
    assert await ask(await template.start(), look) == [[], ["seed.txt"]]
    assert not any(map(os.path.exists, paths))
    assert (tmp_path / "files/app/data/seed.txt").exists()


async def test_where_an_overlay_would_lack_attributes_each_episode_gets_a_copy(tmp_path):
    old_kernel = "import os\ndef refuse(*_): raise OSError\nos.setxattr = refuse"
    image = make_image(tmp_path, libraries={"sitecustomize.py": old_kernel})
    async with open_template(image, {}, tmp_path) as template:
        first, second = await start_many(template, 2)
        assert "overlay" not in await ask(first, "Path('/proc/mounts').read_text().split()[:3]")
        await ask(first, "os.remove('server.py')")
        assert await ask(second, "os.path.exists('server.py')")


async def test_a_server_has_the_images_variables_and_the_given_ones_and_none_of_the_workers(template):
    server = await template.start()
    variables = await ask(server, "dict(os.environ)")
    assert variables.keys() == {"A", "B", "HOME", "LANG", "PATH", "PYTHONHASHSEED"}
    assert (variables["A"], variables["B"]) == ("image", "given")
    assert await ask(server, "[name for name in os.listdir('/proc') if name.isdigit()]") == ["1"]
    assert "secret" not in await ask(server, "Path('/proc/1/environ').read_text()")


async def test_a_server_sees_the_hosts_programs_beside_the_images_files_but_no_token_file(template, tmp_path):
    (tmp_path / "token").write_text("secret")
    server = await template.start()
    hidden = [str(tmp_path / "token"), str(ROOT / "pyproject.toml"), "/etc/shadow", "/var/log"]
    assert await ask(server, f"list(filter(os.path.exists, {hidden}))") == []
    assert set(await ask(server, "os.listdir('/usr/share')")) > {"mine"}
    assert await ask(server, "subprocess.getoutput('python -c \"import sys; print(sys.prefix)\"')") == sys.prefix


async def test_a_server_cannot_change_its_libraries_and_neither_it_nor_its_children_have_capabilities(tmp_path):
    async with open_template(make_image(tmp_path, libraries={}), {}, tmp_path) as template:
        server = await template.start()
        assert await ask(server, "attempt(Path(sys.prefix, 'new').touch)") == "OSError"
        assert await ask(server, "[os.statvfs(path).f_flag & os.ST_RDONLY for path in ('/proc', '/bin')]") == [1, 1]
        for process in ("1", "self"):
            lines = await ask(server, f"subprocess.getoutput('grep ^Cap /proc/{process}/status').splitlines()")
            assert {int(line.split()[1], 16) for line in lines} == {0}


async def test_a_server_holds_no_descriptor_of_the_templates_or_another_episodes(template):
    _, second = await start_many(template, 2)
    process = psutil.Process(second.pid)
    await until(lambda: process.num_fds() == 4)  # the standard three, and its listener
    assert os.getsid(second.pid) == second.pid


async def test_each_episode_has_every_port_to_itself_whichever_program_listens(tmp_path):
    child = (
        "import os, socket\ns = socket.create_server(('', 80))\nprint(flush=True)\ns.accept()[0].send(os.urandom(8))"
    )
    start = "import subprocess\nsubprocess.Popen(['python', 'child.py'], stdout=subprocess.PIPE).stdout.readline()"
    image = make_image(tmp_path, start, files={"app/child.py": child})
    async with open_template(image, {}, tmp_path) as template:
        call = "socket.create_connection(('localhost', 80)).recv(8).hex()"
        heard = {await ask(server, call) for server in await start_many(template, 2)}
    assert len(heard) == 2


async def test_a_server_may_first_try_whether_its_port_is_free(tmp_path):
    before = "import socket\nwith socket.socket() as probe: probe.bind(('', 18765))"
    async with open_template(make_image(tmp_path, before), {}, tmp_path) as template:
        assert await ask(await template.start(), "1 + 1") == 2


async def test_an_unprivileged_user_gets_separate_episodes():
    """Root becomes nobody. If nobody may not read the checkout, root becomes a user without capabilities instead."""
    nobody = pwd.getpwnam("nobody")
    as_nobody = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    needed = ["test", "-r", __file__, "-a", "-x", sys.executable]
    with tempfile.TemporaryDirectory() as folder:
        if os.geteuid() != 0:
            said = await output_of(PLAY_TWO, folder)
        elif subprocess.run(needed, cwd="/", **as_nobody).returncode == 0:
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            said = await output_of(PLAY_TWO, folder, **as_nobody)
        else:
            said = await output_of(PLAY_TWO, folder, through=["unshare", "--map-user=1000", "--map-group=1000"])
    assert said == "[True, False]"


async def test_a_host_that_allows_no_user_namespaces_is_refused_with_the_setting(tmp_path):
    said = await output_of(IN_A_NAMESPACE_THAT_ALLOWS_NO_MORE + PLAY_TWO, tmp_path)
    assert said.startswith("this host does not let episodes be separated")
    assert "Its user.max_user_namespaces is 0" in said
