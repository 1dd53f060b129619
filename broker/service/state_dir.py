"""The state folder: one broker at a time, and what that broker's own workers need to find the next one.

A full disk does not keep a broker from starting. A folder that cannot be used for any other reason does.
"""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from broker.console.disks import NO_ROOM, has_room, is_private, temporary_folders
from broker.console.options import split_address
from broker.episodes import BrokerError
from broker.service import socket_folder
from broker.settings.options import state_home
from broker.workers.scratch import Scratch

_HOST_LINK = "host"
"""In a state folder whose name lacks its host's: a symbolic link whose target is that name."""
_SOCKETS_PREFIX = "eb-"
_MAX_BASE_BYTES = 88
"""A socket's whole path is limited to about 100 bytes, so it cannot be in the state folder, nor in every TMPDIR."""

log = logging.getLogger(__name__)


@dataclass
class StateDir:
    path: Path
    socket: str
    """Where this host's workers dial. It needs no TLS, and does not move with the port."""
    token: str
    is_locked: bool
    """False if the disk had no room for the lock. No journal may then be opened."""

    @property
    def workers(self) -> Path:
        """Without the lock they must not be where another broker looks."""
        return self.path / "workers" if self.is_locked else self.path / f"workers-of-{os.getpid()}"


def _own_state_dir(address: str) -> Path:
    """One for each host, since hosts may share a home."""
    host, port = split_address(address)
    return state_home() / f"{host}-{port}-on-{socket.gethostname()}"


def default_state_dir(address: str) -> Path:
    """This host's own, unless there is an older one, named for the address alone, that no other host has taken."""
    host, port = split_address(address)
    own = _own_state_dir(address)
    unnamed = state_home() / f"{host}-{port}"
    link = unnamed / _HOST_LINK
    if os.path.islink(link):
        return unnamed if os.readlink(link) == socket.gethostname() else own
    return unnamed if os.path.isdir(unnamed) and not os.path.isdir(own) else own


def choose_default_state_dir(address: str) -> Path:
    """A folder that is named for the address alone goes to the first host that starts a broker there."""
    folder = default_state_dir(address)
    link = folder / _HOST_LINK
    own = _own_state_dir(address)
    if folder == own or os.path.islink(link):
        return folder
    if _may_be_in_use_elsewhere(folder):
        log.warning("%s may be another host's, so this one uses %s. --state-dir opens either.", folder, own)
        return own
    with contextlib.suppress(OSError):  # another host came first, or the disk is full
        link.symlink_to(socket.gethostname())
    return default_state_dir(address)


def _may_be_in_use_elsewhere(folder: Path) -> bool:
    """A broker that is running, or has left workers, has the folder of its socket on its own host."""
    try:
        _, _, sockets = (folder / "lock").read_text(errors="replace").partition("\n")
    except OSError:
        return False
    return bool(Scratch.all_in(folder / "workers")) and not is_private(Path(sockets))


@contextlib.contextmanager
def claim_state_dir(path: Path | None) -> Iterator[StateDir]:
    """With no path, a temporary folder."""
    with contextlib.ExitStack() as stack:
        if path is None:
            path = _temporary_folder("episode-broker-")
            stack.callback(shutil.rmtree, path, ignore_errors=True)
        lock = _lock(path, stack)
        recorded = lock.readall().decode(errors="replace") if lock else ""
        token, _, sockets = recorded.partition("\n")
        is_ours = Path(sockets).name.startswith(_SOCKETS_PREFIX)
        if not (is_ours and stack.enter_context(socket_folder.locked(Path(sockets)))):
            token = secrets.token_urlsafe()
            sockets = str(_temporary_folder(_SOCKETS_PREFIX))
            stack.enter_context(socket_folder.locked(Path(sockets)))
            if lock:
                _record(lock, f"{token}\n{sockets}")
        state = StateDir(path, f"unix:{sockets}/s", token, is_locked=lock is not None)
        stack.callback(socket_folder.release, Path(sockets), state.workers)
        yield state


def _lock(path: Path, stack: contextlib.ExitStack) -> FileIO | None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = stack.enter_context(FileIO(path / "lock", "a+", opener=lambda name, flags: os.open(name, flags, 0o600)))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise BrokerError(f"another broker is using {path}. Stop it, or choose another --state-dir.") from None
    except OSError as error:
        if error.errno in NO_ROOM:
            return None
        raise BrokerError(f"cannot use {path}: {error.strerror}. Choose another --state-dir.") from None
    lock.seek(0)
    return lock


def _record(lock: FileIO, text: str) -> None:
    try:
        lock.truncate(0)
        lock.write(os.fsencode(text))
    except OSError as error:
        log.warning("cannot write %s: %s. This broker's workers will not find the next.", lock.name, error.strerror)


def _temporary_folder(prefix: str) -> Path:
    bases = [base for base in temporary_folders() if len(bytes(base)) <= _MAX_BASE_BYTES]
    for base in sorted(bases, key=has_room, reverse=True):
        with contextlib.suppress(OSError):
            return Path(tempfile.mkdtemp(prefix=prefix, dir=base))
    raise BrokerError("no temporary folder can be written. Free some space, or set TMPDIR.")
