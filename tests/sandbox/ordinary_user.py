"""Runs a command as a real user who is not root, and whom the host knows only for that long. It needs root.

In a mount namespace of the command's own, that user has a name, subordinate ids, the usual /dev/net/tun, and a way to
the checkout and the tests' folders.
"""

import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path

from broker.sandbox.linux import kernel
from tests.other_user import UID
from tests.upstreams import ROOT

_SUBORDINATE = "ordinary:300000:65536\n"


def as_ordinary_user(home, *, has_subordinate_ids=True):
    """Goes before a command, which then runs under the same process id. `home` becomes the user's."""
    return [sys.executable, "-m", "tests.sandbox.ordinary_user", str(home), _SUBORDINATE if has_subordinate_ids else ""]


def _replace(path, text, stage):
    copy = stage / Path(path).name
    copy.write_text(text)
    copy.chmod(0o644)
    kernel.mount(str(copy), path, flags=kernel.BIND)


def _open_the_way_to(paths):
    """Covers each folder that others may not enter with one that holds only the way to these."""
    opened = {path: os.open(path, os.O_PATH) for path in paths}
    for path in paths:
        for folder in reversed(path.parents):
            if folder.exists() and not folder.stat().st_mode & stat.S_IXOTH:
                kernel.mount("tmpfs", str(folder), "tmpfs", options="mode=755")
    for path, descriptor in opened.items():
        if not path.exists():
            path.mkdir(parents=True)
            kernel.mount(f"/proc/self/fd/{descriptor}", str(path), flags=kernel.BIND | kernel.RECURSIVE)


def main():
    home, subordinate, *command = sys.argv[1:]
    os.umask(0o022)
    kernel.unshare(kernel.NEW_MOUNTS)
    kernel.mount("", "/", flags=kernel.RECURSIVE | kernel.PRIVATE)
    device = os.stat("/dev/net/tun").st_rdev
    kernel.mount("tmpfs", "/dev/net", "tmpfs", options="mode=755")
    os.mknod("/dev/net/tun", stat.S_IFCHR, device)
    os.chmod("/dev/net/tun", 0o666)
    stage = Path(tempfile.mkdtemp(dir="/dev/net"))
    _replace("/etc/passwd", f"{Path('/etc/passwd').read_text()}ordinary:x:{UID}:{UID}::{home}:/bin/sh\n", stage)
    _replace("/etc/subuid", subordinate, stage)
    _replace("/etc/subgid", subordinate, stage)
    _open_the_way_to(sorted({ROOT, Path(sys.base_prefix), Path(sys.base_prefix).resolve(), Path(home)}))
    os.chown(home, UID, UID)
    os.setgroups([])
    os.setgid(UID)
    os.setuid(UID)
    own = {"HOME": home, "USER": "ordinary", "LOGNAME": "ordinary", "UV_CACHE_DIR": f"{home}/uv"}
    path = os.pathsep.join(folder for folder in os.get_exec_path() if os.access(folder, os.X_OK))
    os.execve(shutil.which(command[0]), command, os.environ | own | {"PATH": path})


if __name__ == "__main__":
    main()
