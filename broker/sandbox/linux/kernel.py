"""The Linux calls that Python lacks. Each raises `OSError` when it fails."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import resource
import signal
import struct
from collections.abc import Collection, Iterator

NEW_MOUNTS = 0x00020000
NEW_HOSTNAME = 0x04000000
NEW_IPC = 0x08000000
NEW_USERS = 0x10000000
NEW_PIDS = 0x20000000
NEW_NETWORK = 0x40000000
_SHARE_MEMORY = 0x100
_STACK_BYTES = 16384

READ_ONLY = 0x1
BIND = 0x1000
RECURSIVE = 0x4000
PRIVATE = 0x40000
_REMOUNT = 0x20
_DETACH = 0x2

_SET_PARENT_DEATH_SIGNAL = 1
_SET_DUMPABLE = 4
_DROP_FROM_BOUNDING_SET = 24
_SET_NO_NEW_PRIVILEGES = 38
_MOST_CAPABILITIES = 64
_CAPABILITIES_VERSION = 0x20080522

_PIDFD_SEND_SIGNAL = 424
_PIDFD_OPEN = 434
_OPENAT2 = 437
_WORKING_FOLDER = -100
_NO_MAGIC_LINKS = 0x2

_libc = ctypes.CDLL(None, use_errno=True)
_libc.prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_CapabilityHeader = ctypes.c_uint32 * 2
_CapabilitySets = ctypes.c_uint32 * 6


def unshare(namespaces: int) -> None:
    _check(_libc.unshare(namespaces), "unshare")


def enter(descriptor: int, namespaces: int) -> None:
    """The descriptor is a namespace's or a process's."""
    _check(_libc.setns(descriptor, namespaces), "setns")


@contextlib.contextmanager
def idle_child(namespaces: int) -> Iterator[int]:
    """A process in new namespaces. It shares our memory and runs only C, so it costs far less than a fork."""
    stack = ctypes.create_string_buffer(_STACK_BYTES)
    top = ctypes.c_void_p(ctypes.addressof(stack) + _STACK_BYTES)
    child = _check(_libc.clone(_libc.pause, top, namespaces | _SHARE_MEMORY | signal.SIGCHLD, None), "clone")
    try:
        yield child
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def write(path: str, text: str) -> None:
    """In one call, as the kernel's own files demand."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)


def open_process(pid: int) -> int:
    """A descriptor that never comes to mean another process, and is readable once this one has ended."""
    return _check(_libc.syscall(_PIDFD_OPEN, pid, 0), "pidfd_open")


def kill_process(descriptor: int) -> None:
    _check(_libc.syscall(_PIDFD_SEND_SIGNAL, descriptor, signal.SIGKILL, None, 0), "pidfd_send_signal")


def open_within_root(path: str, flags: int) -> int:
    """Follows none of the links in /proc, which may lead outside."""
    how = struct.pack("QQQ", flags, 0o666 if flags & os.O_CREAT else 0, _NO_MAGIC_LINKS)
    return _check(_libc.syscall(_OPENAT2, _WORKING_FOLDER, os.fsencode(path), how, ctypes.c_size_t(len(how))), path)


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


def prepare_descriptors() -> None:
    """For a helper, whose forks get no input, and may open as many files as the host allows."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))


def die_with_parent() -> None:
    prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def continue_in_a_child() -> None:
    """Each of the two ends with the other."""
    child = os.fork()
    if child:
        _, status = os.waitpid(child, 0)
        os._exit(os.waitstatus_to_exitcode(status) % 256)
    die_with_parent()


def hide_from_others() -> None:
    """Until it runs another program, nothing can trace this process or look at its descriptors."""
    prctl(_SET_DUMPABLE, 0)


def forbid_new_capabilities() -> None:
    """No program that this process or its descendants run gains any."""
    prctl(_SET_NO_NEW_PRIVILEGES, 1)
    bound_capabilities(())


def bound_capabilities(kept: Collection[int]) -> None:
    """No program that it runs has others."""
    try:
        for capability in range(_MOST_CAPABILITIES):
            if capability not in kept:
                prctl(_DROP_FROM_BOUNDING_SET, capability)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which means that the last has been passed
            raise


def drop_capabilities() -> None:
    _check(_libc.capset(_CapabilityHeader(_CAPABILITIES_VERSION, 0), _CapabilitySets()), "capset")


def prctl(option: int, first: int, second: int = 0) -> None:
    _check(_libc.prctl(option, first, second, 0, 0), "prctl")


def _check(result: int, call: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{call}: {os.strerror(number)}")
    return result
