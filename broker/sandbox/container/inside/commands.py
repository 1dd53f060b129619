"""What is done in a sandbox, each by a fork of the engine that enters it for good.

A request's descriptors begin with the sandbox's process 1 and its user namespace. From then on all files are the
episode's, so nothing may be imported, and no library may look a user up.
"""

import contextlib
import errno
import os
import resource
import signal
import stat
import sys
import warnings  # noqa: F401 (os.execvpe imports it)
from typing import NamedTuple

from ...linux import kernel
from ...linux.forker import Request, tell

_CAPABILITIES = (0, 1, 3, 4, 5, 6, 7, 8, 10, 18, 31)
"""Docker's, without those for devices, raw packets and the audit log."""
_NAMESPACES = kernel.NEW_MOUNTS | kernel.NEW_NETWORK | kernel.NEW_IPC | kernel.NEW_HOSTNAME
_LONGEST_TABLE = 2**20
_FIRST_TO_BE_KILLED = "1000"


class _User(NamedTuple):
    uid: int
    gid: int
    groups: list[int]
    home: str


def run(request: Request) -> None:
    """Its further descriptors are the command's input and output."""
    asked = request.message
    _, _, stdin, output = request.descriptors
    for standard, descriptor in enumerate((stdin, output, output)):
        os.dup2(descriptor, standard)
    kernel.write("/proc/self/oom_score_adj", _FIRST_TO_BE_KILLED)  # should the host itself run out of memory
    enter(request)
    user = _look_up(asked["user"])
    os.makedirs(asked["folder"], exist_ok=True)
    os.chdir(asked["folder"])
    kernel.bound_capabilities(_CAPABILITIES)
    if asked["has_several_users"]:
        os.setgroups(user.groups)
        os.setgid(user.gid)
        os.setuid(user.uid)
    # After the change of user, so that a command can start even where others have used up the processes.
    _limit(resource.RLIMIT_NPROC, asked["processes"])
    _limit(resource.RLIMIT_FSIZE, asked["disk"])
    _limit(resource.RLIMIT_CORE, 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    program = asked["command"][0]
    try:
        os.execvpe(program, asked["command"], {"HOME": user.home, **asked["variables"]})
    except OSError as error:
        raise OSError(error.errno, error.strerror, program) from None


def open_file(request: Request) -> None:
    """As the sandbox's root. Answers with the file's descriptor."""
    path = request.message["path"]
    enter(request)
    flags = os.O_RDONLY
    if request.message["to_write"]:
        make_way_to(path)
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    try:
        opened = kernel.open_within_root(path, flags | os.O_NONBLOCK)
    except BlockingIOError:  # which would pass for the host's failure
        raise OSError(errno.EBUSY, "A process has a lease on it", path) from None
    found = os.fstat(opened)
    if not stat.S_ISREG(found.st_mode) or os.fstatvfs(opened).f_blocks == 0:  # a pipe, a device, or one of /proc
        raise OSError(errno.EINVAL, "Not a plain file", path)
    tell(request.channel, {}, [opened])


def make_way_to(path: str) -> None:
    """Only on the sandbox's disk, since a /dev/shm that it has filled would pass for the host's failure."""
    if os.path.realpath(path).startswith("/dev/"):
        raise OSError(errno.EINVAL, "Not a plain file", path)
    os.makedirs(os.path.dirname(path), exist_ok=True)


def end_groups(request: Request) -> None:
    """Kills a session's process groups that are newer than a process."""
    enter(request)
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(OSError):  # it has ended
            if os.getsid(pid) == request.message["session"] and os.getpgid(pid) > request.message["after"]:
                os.killpg(os.getpgid(pid), signal.SIGKILL)


def enter(request: Request) -> None:
    init, users, *_ = request.descriptors
    sys.meta_path.clear()
    kernel.hide_from_others()
    kernel.enter(init, _NAMESPACES)
    kernel.enter(users, kernel.NEW_USERS)


def _limit(what: int, most: int) -> None:
    _, ours = resource.getrlimit(what)
    most = most if ours == resource.RLIM_INFINITY else min(most, ours)
    resource.setrlimit(what, (most, most))


def _look_up(written: str) -> _User:
    """As Docker reads USER: a name or a number, and perhaps `:GROUP`."""
    name, _, group = written.partition(":")
    name = name or "0"
    unlisted = [[name, "", name, "0", "", "/"]] if name.isdecimal() else []
    name, _, uid, gid, _, home, *_ = _find(name, _table("/etc/passwd", 7) + unlisted, "user")
    groups = _table("/etc/group", 4)
    if group:
        gid = group if group.isdecimal() else _find(group, groups, "group")[2]
    joined = [int(row[2]) for row in groups if not group and name in row[3].split(",")]
    return _User(int(uid), int(gid), [int(gid), *joined], home)


def _find(wanted: str, rows: list[list[str]], what: str) -> list[str]:
    for row in rows:
        if wanted in (row[0], row[2]):
            return row
    raise OSError(errno.ENOENT, f'the image has no {what} "{wanted}"')


def _table(path: str, width: int) -> list[list[str]]:
    if not os.path.isfile(path):
        return []
    with open(path, "rb", buffering=0) as file:
        rows = [line.split(":") for line in file.read(_LONGEST_TABLE).decode(errors="replace").splitlines()]
    return [row for row in rows if len(row) == width and row[2].isdecimal() and (width < 7 or row[3].isdecimal())]
