"""The state folder: one broker at a time, and what that broker's own workers need to find the next one."""

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from broker.episodes import BrokerError


@dataclass(frozen=True)
class StateDir:
    path: Path
    socket: str
    """Where this host's workers dial. It needs no TLS, and does not move with the port."""
    token: str

    @property
    def workers(self) -> Path:
        return self.path / "workers"


@contextlib.contextmanager
def claim_state_dir(path: Path | None) -> Iterator[StateDir]:
    """With no path, a temporary folder."""
    with contextlib.ExitStack() as stack:
        path = path or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="episode-broker-")))
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context(
                open(path / "lock", "a+", opener=lambda name, flags: os.open(name, flags, 0o600))
            )
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock.seek(0)
            token, _, sockets = lock.read().partition("\n")
            # A socket's path is limited to about 100 bytes, so it cannot be in the state folder itself.
            if not _is_private(sockets):
                token, sockets = secrets.token_urlsafe(), tempfile.mkdtemp(prefix="eb-")
                lock.truncate(0)
                print(token, sockets, sep="\n", end="", file=lock, flush=True)
        except BlockingIOError:
            raise BrokerError(f"another broker is using {path}. Stop it, or choose another --state-dir.") from None
        except OSError as error:
            with contextlib.suppress(OSError):  # closing tries the failed write again
                stack.close()
            raise BrokerError(f"cannot use {path}: {error.strerror}. Choose another --state-dir.") from None
        stack.callback(shutil.rmtree, sockets, ignore_errors=True)
        yield StateDir(path, f"unix:{sockets}/s", token)


def _is_private(folder: str) -> bool:
    try:
        status = os.lstat(folder)
    except (OSError, ValueError):
        return False
    return Path(folder).name.startswith("eb-") and status.st_uid == os.getuid() and status.st_mode == 0o40700
