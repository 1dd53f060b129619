"""The state folder: one broker at a time, and what that broker's own workers need to find the next one.

A full disk does not keep a broker from starting. A folder that cannot be used for any other reason does.
"""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from broker.console.disks import NO_ROOM, has_room, is_private, remove_empty_spares, temporary_folders
from broker.episodes import BrokerError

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
    is_handed_over: bool = False
    """Workers stay behind, so the folder of the socket must too."""

    @property
    def workers(self) -> Path:
        """Without the lock they must not be where another broker looks."""
        return self.path / "workers" if self.is_locked else self.path / f"workers-of-{os.getpid()}"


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
        if not (Path(sockets).name.startswith(_SOCKETS_PREFIX) and is_private(Path(sockets))):
            token = secrets.token_urlsafe()
            sockets = str(_temporary_folder(_SOCKETS_PREFIX))
            if lock:
                _record(lock, f"{token}\n{sockets}")
        state = StateDir(path, f"unix:{sockets}/s", token, is_locked=lock is not None)
        stack.callback(lambda: state.is_handed_over or shutil.rmtree(sockets, ignore_errors=True))
        stack.callback(remove_empty_spares, state.workers)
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
