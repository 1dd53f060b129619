"""Which of the host's ids stand for an image's users.

An ordinary user is the image's root, and lends its other users the subordinate ids that the host has given it. The
host's root takes ids that belong to nobody, since the kernel holds root to no limit on processes.
"""

import os
import pwd
import shutil
import subprocess
from typing import Literal, NamedTuple

from ...linux import kernel
from . import USERS

_UNOWNED = 2_000_000_000
"""Above all that systemd and useradd give out."""
_EVERY_ID = ["0", "0", "4294967295"]

Kind = Literal["uid", "gid"]
KINDS: tuple[Kind, Kind] = ("uid", "gid")


class Range(NamedTuple):
    inside: int
    outside: int
    length: int


def ranges_on_host(kind: Kind) -> list[Range]:
    own = os.geteuid() if kind == "uid" else os.getegid()
    if _is_hosts_root():
        return [Range(0, _UNOWNED, USERS), Range(USERS, own, 1)]  # the last lets builds read root's own folders
    return [Range(0, own, 1), *_subordinate(kind)[:1]]


def has_several_users() -> bool:
    return all(len(ranges_on_host(kind)) > 1 for kind in KINDS)


def map_to_host(pid: int) -> None:
    """For a process that has just made a user namespace."""
    for kind in KINDS:
        ranges = ranges_on_host(kind)
        if _is_hosts_root():
            _write_map(pid, kind, ranges)
        elif has_several_users():
            subprocess.run(
                [f"new{kind}map", str(pid), *(str(number) for each in ranges for number in each)], check=True
            )
        else:
            kernel.write(f"/proc/{pid}/setgroups", "deny")
            _write_map(pid, kind, ranges[:1])


def _is_hosts_root() -> bool:
    return os.geteuid() == 0 and _read("/proc/self/uid_map").split() == _EVERY_ID


def _subordinate(kind: Kind) -> list[Range]:
    user = os.geteuid()
    try:
        names = (str(user), pwd.getpwuid(user).pw_name)
        lines = [line.strip().split(":") for line in _read(f"/etc/sub{kind}").splitlines()]
    except (KeyError, FileNotFoundError):
        return []
    given = [Range(1, int(line[1]), min(int(line[2]), USERS - 1)) for line in lines if line[0] in names]
    return given if user and shutil.which(f"new{kind}map") else []


def _read(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.read().decode(errors="replace")


def _write_map(pid: int, kind: Kind, ranges: list[Range]) -> None:
    kernel.write(f"/proc/{pid}/{kind}_map", "".join(f"{each.inside} {each.outside} {each.length}\n" for each in ranges))
