"""The files that a server sees: the image's, and of the host's only what Python needs, read-only.

The image's root is built once, in memory. Each episode gets a copy of it that is its own to change.
"""

from __future__ import annotations

import compileall
import os
import re
import shutil
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from ...linux import kernel, network
from .plan import HOME, OURS, PACKAGE, PLAN, Plan

# Never the whole of /etc, nor of an interpreter's prefix, which may be ~/.local: token files are kept in such places.
_OF_THE_SYSTEM = (
    *("/bin", "/sbin", "/lib", "/lib64"),
    *("/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/share"),
    *("/etc/alternatives", "/etc/ssl/certs", "/etc/pki/ca-trust", "/etc/pki/tls/certs"),
    *("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", network.TUN),
)
_OF_A_PREFIX = ("bin", "lib", "lib64", "ssl", "share/zoneinfo")
_COPIED = (
    *("/etc/hosts", "/etc/services", "/etc/protocols"),
    *("/etc/ld.so.cache", "/etc/mime.types", "/etc/ssl/cert.pem", "/etc/pki/tls/cert.pem"),
)
_WRITTEN = {
    "/etc/passwd": f"root:x:0:0:root:{HOME}:/bin/sh\n",
    "/etc/group": "root:x:0:\n",
    "/etc/nsswitch.conf": "hosts: files dns\n",
}
_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
}
_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")

_SHARED = f"{OURS}/shared"
"""A file that lists the paths that come from the host."""
_STAGE = f"{OURS}/stage"
"""Where each episode mounts its root before it moves in."""
IMAGE_ALONE = f"{OURS}/image"
"""The image's root without what is mounted in it."""


def enter_image(plan: Plan, root: str) -> None:
    """Builds the image's root over the folder `root`, and moves into it."""
    kernel.mount("", "/", flags=kernel.RECURSIVE | kernel.PRIVATE)
    kernel.mount("tmpfs", root, "tmpfs", options="mode=755")
    shared = [part for path in _from_the_host(plan.python) for part in _around_the_image(path, plan.files)]
    _lay_out(root, shared)
    # After the layout, which would otherwise write through the image's links, to the host's files.
    shutil.copytree(plan.files, root, symlinks=True, dirs_exist_ok=True)
    _share(shared, root)
    for target in _mounts_below(root):
        kernel.make_read_only(target)
    _mount_proc(root)
    kernel.make_read_only(f"{root}/proc")
    for part in ("linux", "fork/inside"):
        code = Path(__file__).parents[2] / part
        shutil.copytree(code, f"{root}{OURS}/{PACKAGE}/{part}", ignore=shutil.ignore_patterns("__pycache__"))
    kernel.change_root(root)
    kernel.mount("/", IMAGE_ALONE, flags=kernel.BIND)
    os.makedirs(plan.workdir, exist_ok=True)
    Path(PLAN).write_text(plan.dump())
    Path(_SHARED).write_text("\0".join(shared))
    compileall.compile_dir(f"{OURS}/{PACKAGE}", quiet=2)


class EpisodeRoots:
    """Made once, in the image's root."""

    def __init__(self) -> None:
        self._shared = Path(_SHARED).read_text().split("\0")
        self._overlays = _overlays_work()

    def enter_new(self) -> None:
        """Call it in new mount and pid namespaces. What the episode writes is in memory, and goes with them."""
        kernel.mount("tmpfs", _STAGE, "tmpfs")
        root = _overlay() if self._overlays else _copy()
        _share(self._shared, root)
        kernel.mount("devpts", f"{root}/dev/pts", "devpts", options="newinstance,ptmxmode=666")
        _mount_proc(root)
        kernel.change_root(root)


def _from_the_host(python: str) -> list[str]:
    prefixes = {sys.base_prefix, os.path.realpath(sys.base_prefix)}
    prefixes.update(str(link.parent.parent) for link in _links_from(Path(python)))
    wanted = {os.path.join(prefix, part) for prefix in prefixes for part in _OF_A_PREFIX}
    virtual_environment = Path(python).parent.parent
    if (virtual_environment / "pyvenv.cfg").exists():
        wanted.add(str(virtual_environment))
    found = {Path(path) for path in wanted.union(_OF_THE_SYSTEM) if os.path.exists(path)}
    return sorted(str(path) for path in found if found.isdisjoint(path.parents))


def _links_from(path: Path) -> Iterator[Path]:
    yield path
    if path.is_symlink():
        yield from _links_from(Path(os.path.normpath(path.parent / os.readlink(path))))


def _around_the_image(path: str, files: str) -> Iterator[str]:
    """The parts of a path of the host's that hide none of the image's files."""
    if not os.path.lexists(files + path):
        if os.path.exists(path):
            yield path
    elif os.path.isdir(path):
        for name in os.listdir(path):
            yield from _around_the_image(f"{path}/{name}", files)


def _lay_out(root: str, shared: list[str]) -> None:
    def place(path: str) -> Path:
        os.makedirs(root + os.path.dirname(path), exist_ok=True)
        return Path(root + path)

    for path in _TEMPORARY:
        place(path).mkdir()
        place(path).chmod(0o1777)
    for path in (HOME, "/home", "/run", "/proc", "/dev/pts", _STAGE, IMAGE_ALONE):
        place(path).mkdir()
    for path in filter(os.path.isfile, _COPIED):
        shutil.copyfile(path, place(path))
    for path, text in _WRITTEN.items():
        place(path).write_text(text)
    place("/etc/resolv.conf").write_text(network.resolver_config())
    with place("/etc/hosts").open("a") as hosts:
        hosts.write(f"\n127.0.0.1 localhost {socket.gethostname()}\n")
    for path, target in _LINKS.items():
        place(path).symlink_to(target)
    for path in shared:
        if os.path.isdir(path):
            place(path).mkdir()
        else:
            place(path).touch()


def _share(paths: list[str], root: str) -> None:
    for path in paths:
        kernel.mount(path, root + path, flags=kernel.BIND | kernel.RECURSIVE)


def _mounts_below(root: str) -> list[str]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escaped = [os.fsdecode(line.split(b" ")[4]) for line in lines]
    targets = [re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), target) for target in escaped]
    return [target for target in targets if target.startswith(f"{root}/")]


def _mount_proc(root: str) -> None:
    kernel.mount("proc", f"{root}/proc", "proc", os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)


def _overlay() -> str:
    for name in ("root", "changes", "work"):
        os.mkdir(f"{_STAGE}/{name}")
    layers = f"lowerdir={IMAGE_ALONE},upperdir={_STAGE}/changes,workdir={_STAGE}/work,userxattr"
    kernel.mount("overlay", f"{_STAGE}/root", "overlay", options=layers)
    return f"{_STAGE}/root"


def _copy() -> str:
    shutil.copytree(IMAGE_ALONE, _STAGE, symlinks=True, dirs_exist_ok=True)
    return _STAGE


def _overlays_work() -> bool:
    """Before Linux 6.6 a tmpfs has no attributes, without which an overlay cannot remove one of the image's folders."""
    child = os.fork()
    if child == 0:
        try:
            kernel.unshare(kernel.NEW_MOUNTS)
            kernel.mount("tmpfs", _STAGE, "tmpfs")
            os.setxattr(_STAGE, "user.probe", b"")
            _overlay()
        except OSError:
            os._exit(1)
        os._exit(0)
    _, status = os.waitpid(child, 0)
    return status == 0
