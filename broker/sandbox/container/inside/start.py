"""Makes a sandbox. This runs in a new fork, where each page that Python touches is copied, so it keeps to plain calls.

The overlay is mounted here and not by bubblewrap, which cannot make it `volatile`. Without that, the end of each
episode would wait until the host had written all its disk's pending data.
"""

import json
import os
import signal

from ...linux import kernel, network
from ...linux.forker import Request, tell
from . import USERS, WATCHED

_HOSTNAME = "sandbox"
_IN_ETC = {
    "hostname": f"{_HOSTNAME}\n",
    "hosts": f"127.0.0.1 localhost {_HOSTNAME}\n::1 localhost\n",
    "resolv.conf": network.resolver_config(),
}
_INIT = "/dev/init"
_SHARED_MEMORY = 64 * 2**20
"""As in Docker."""


def start(request: Request) -> None:
    """Answers with descriptors of its process 1, its user namespace and, if it may call out, its interface.

    A further descriptor is of a process whose network it is to share.
    """
    asked = request.message
    folder = os.path.abspath(asked["name"])
    if request.descriptors:
        kernel.enter(request.descriptors[0], kernel.NEW_NETWORK)
        kernel.unshare(kernel.NEW_MOUNTS)
        taps = []
    else:
        kernel.unshare(kernel.NEW_MOUNTS | kernel.NEW_NETWORK)
        taps = network.set_up(asked["barred"])
    _make_folders(folder, asked["empty"], with_etc=asked["with_etc"])
    _mount_root(folder, asked["layers"])
    users = _new_user_namespace()
    pid = _start_init(f"{folder}/root", asked["init"])
    init = kernel.open_process(pid)
    try:
        kernel.write(f"{folder}/draft", json.dumps({"pid": pid, "memory": asked["memory"], "disk": asked["disk"]}))
        os.rename(f"{folder}/draft", f"{folder}/{WATCHED}")
        kernel.enter(users, kernel.NEW_USERS)
        kernel.write("/proc/sys/user/max_user_namespaces", "0")  # within it, as one would be a way round the limits
        tell(request.channel, {}, [init, users, *taps])
    except OSError:
        kernel.kill_process(init)
        raise


def _make_folders(folder: str, empty: list[str], *, with_etc: bool) -> None:
    for name in ("", "root", "work", "changes"):
        os.mkdir(f"{folder}/{name}")
    if with_etc:
        os.mkdir(f"{folder}/changes/etc")
        for name, text in _IN_ETC.items():
            kernel.write(f"{folder}/changes/etc/{name}", text)
    for path in (f"{folder}/changes{each}" for each in empty):
        os.makedirs(path)
        os.chmod(path, 0o777)
        os.setxattr(path, "user.overlay.opaque", b"y")


def _mount_root(folder: str, layers: list[str]) -> None:
    # By number, since the options have room for neither long paths nor their commas.
    paths = [f"{folder}/changes", f"{folder}/work", *layers]
    upper, work, *lower = (str(os.open(path, os.O_PATH)) for path in paths)
    os.chdir("/proc/self/fd")
    options = f"lowerdir={':'.join(lower)},upperdir={upper},workdir={work},userxattr,volatile"
    kernel.mount("overlay", f"{folder}/root", "overlay", options=options)
    os.chdir("/")


def _new_user_namespace() -> int:
    """The kernel counts processes for each."""
    with kernel.idle_child(kernel.NEW_USERS) as child:
        for name in ("uid_map", "gid_map"):
            kernel.write(f"/proc/{child}/{name}", _images_ids(name))
        return os.open(f"/proc/{child}/ns/user", os.O_RDONLY)


def _images_ids(name: str) -> str:
    """Ours, each as itself, but for the one that stands for the host's root."""
    with open(f"/proc/self/{name}", "rb", buffering=0) as file:
        ranges = [line.split() for line in file.read().decode().splitlines()]
    return "".join(f"{first} {first} {length}\n" for first, _, length in ranges if int(first) < USERS)


def _start_init(root: str, init: str) -> int:
    """Returns once catatonit runs, which it shows by closing its descriptors. It only collects orphans."""
    errors, write_errors = os.pipe()
    info, write_info = os.pipe()
    starting, while_starting = os.pipe()
    os.set_inheritable(write_info, True)
    os.set_inheritable(while_starting, True)
    options = [
        *("--unshare-pid", "--unshare-ipc", "--unshare-uts", "--hostname", _HOSTNAME, "--cap-drop", "ALL"),
        *("--bind", root, "/", "--proc", "/proc", "--dev", "/dev", "--ro-bind", init, _INIT),
        *("--perms", "1777", "--size", str(_SHARED_MEMORY), "--tmpfs", "/dev/shm", "--remount-ro", "/dev"),
        *("--info-fd", str(write_info), "--as-pid-1"),
    ]
    given = [(os.POSIX_SPAWN_DUP2, write_errors, 2)]
    bwrap = os.posix_spawnp("bwrap", ["bwrap", *options, _INIT, "-P"], {}, file_actions=given)
    for writing in (write_errors, write_info, while_starting):
        os.close(writing)
    os.read(starting, 1)
    os.kill(bwrap, signal.SIGKILL)  # all that is left for it is to wait
    os.waitpid(bwrap, 0)
    os.set_blocking(errors, False)
    try:
        complaint = os.read(errors, 4096)
    except BlockingIOError:
        return int(json.loads(os.read(info, 4096))["child-pid"])
    raise OSError(complaint.decode(errors="replace").strip() or "bubblewrap ended")
