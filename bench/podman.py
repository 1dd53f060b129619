"""Rootless Podman at its best: runc, native overlays, and no network, log or events."""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path

from tests.sandbox.ordinary_user import as_ordinary_user
from tests.stack import ROOT

_ON_REQUEST = """
podman="podman --storage-driver=overlay --runtime=runc --cgroup-manager=cgroupfs --events-backend=none"
podman="$podman --log-level=error"
run="$podman run --pull=never --network=none --log-driver=none"
$podman load --quiet --input "$1" >/dev/null
image=$($podman images --quiet | head -1)
while read -r _; do
  (set -e; eval "$2") </dev/null >/dev/null
  echo $?
done
$podman system reset --force >/dev/null
"""


async def podman(opened, archive, script):
    """Never as root, where it would make cgroups. Gives its processes, and a function that runs the script once.

    The script has `$podman`, `$run` and the archive's `$image`.
    """
    home = Path(opened.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
    user = as_ordinary_user(home) if os.geteuid() == 0 else []
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "XDG_RUNTIME_DIR": str(home), "TMPDIR": str(home)}
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    copy = shutil.copy(archive, home)
    os.chmod(copy, 0o644)
    command = [*user, shutil.which("bash"), "-c", _ON_REQUEST, "bash", copy, script]
    shell = await asyncio.create_subprocess_exec(*command, env=variables, cwd=ROOT, **pipes)
    opened.push_async_callback(shell.wait)
    opened.callback(shell.stdin.close)

    async def run_one():
        shell.stdin.write(b"\n")
        assert await shell.stdout.readline() == b"0\n"

    await run_one()
    return [shell.pid], run_one
