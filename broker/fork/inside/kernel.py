"""The Linux calls that Python 3.9 lacks. Each raises `OSError` when it fails."""

from __future__ import annotations

import ctypes
import os
import signal
from pathlib import Path

NEW_MOUNTS = 0x00020000
NEW_IPC = 0x08000000
NEW_USERS = 0x10000000
NEW_PIDS = 0x20000000

READ_ONLY = 0x1
BIND = 0x1000
RECURSIVE = 0x4000
PRIVATE = 0x40000
_REMOUNT = 0x20
_DETACH = 0x2

_SET_PARENT_DEATH_SIGNAL = 1
_DROP_FROM_BOUNDING_SET = 24
_SET_NO_NEW_PRIVILEGES = 38
_CAPABILITIES_VERSION = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)
_CapabilityHeader = ctypes.c_uint32 * 2
_CapabilitySets = ctypes.c_uint32 * 6


def unshare(namespaces: int) -> None:
    _check(_libc.unshare(namespaces), "unshare")


def enter(namespace: int) -> None:
    _check(_libc.setns(namespace, 0), "setns")


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    result = _libc.mount(
        os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode() or None
    )
    _check(result, f"mount {target}")


def make_read_only(target: str) -> None:
    locked = os.statvfs(target).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)  # these may not be cleared
    mount("", target, flags=_REMOUNT | BIND | READ_ONLY | locked)


def change_root(folder: str) -> None:
    """Leaves no way back to the old root."""
    os.chdir(folder)
    _check(_libc.pivot_root(b".", b"."), "pivot_root")
    _check(_libc.umount2(b".", _DETACH), "umount")
    os.chdir("/")


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def forbid_new_capabilities() -> None:
    """No program that this process or its descendants run gains any."""
    _prctl(_SET_NO_NEW_PRIVILEGES, 1)
    last = int(Path("/proc/sys/kernel/cap_last_cap").read_text())
    for capability in range(last + 1):
        _prctl(_DROP_FROM_BOUNDING_SET, capability)


def drop_capabilities() -> None:
    _check(_libc.capset(_CapabilityHeader(_CAPABILITIES_VERSION, 0), _CapabilitySets()), "capset")


def _prctl(option: int, value: int) -> None:
    unused = ctypes.c_ulong(0)
    _check(_libc.prctl(option, ctypes.c_ulong(value), unused, unused, unused), "prctl")


def _check(result: int, call: str) -> None:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{call}: {os.strerror(number)}")
