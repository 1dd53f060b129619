"""What both kinds of image share: a folder for each, named by its content, and a time of their own for builds.

FOLDER/KEY        an entry. Its time is that of its last use.
FOLDER/KEY.use    locked by all who use the entry, so that it is not removed under them.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from pathlib import Path

from broker.console.logs import opening_log
from broker.episodes import MIB, BrokerError
from broker.sandbox.options import SandboxOptions

opening_deadline: ContextVar[asyncio.Timeout | None] = ContextVar("opening_deadline", default=None)
"""The caller's own timeout, which stands still during a build."""

_LOCK_INTERVAL = 0.05


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "episode-broker").expanduser().resolve()


def images_folder() -> Path:
    """Plain files, which hosts may share."""
    return cache_home() / "images"


class Lock:
    """Held until it is released or dropped. filelock has no shared ones, and its import can make `os.fork` raise."""

    _descriptor = -1

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()

    async def share(self) -> None:
        while not self._take(fcntl.LOCK_SH):
            await asyncio.sleep(_LOCK_INTERVAL)

    async def wait_until_alone(self) -> None:
        while not self.take_alone():
            await asyncio.sleep(_LOCK_INTERVAL)

    def take_alone(self) -> bool:
        return self._take(fcntl.LOCK_EX)

    def release(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    __del__ = release

    def _take(self, kind: int) -> bool:
        try:
            fcntl.flock(self._descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


async def use(entry: Path) -> Lock:
    """Makes the entry if need be. It is not removed while the lock is held."""
    lock = Lock(entry.with_suffix(".use"))
    await lock.share()
    entry.mkdir(exist_ok=True)
    os.utime(entry)
    return lock


def entries_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if path.is_dir()]


def unused_entries(folder: Path) -> Iterator[Path]:
    """Oldest first. Nobody can begin to use one until the next is asked for."""
    for entry in sorted(entries_in(folder), key=os.path.getmtime):
        lock = Lock(entry.with_suffix(".use"))
        if lock.take_alone():
            yield entry
        lock.release()


def trim_images(options: SandboxOptions) -> None:
    with contextlib.suppress(FileNotFoundError):  # another worker is at it
        sizes = {entry: _size_of(entry) for entry in entries_in(images_folder())}
        for entry in unused_entries(images_folder()):
            if sum(sizes.values()) <= options.cache_size * MIB:
                return
            (entry / "image").unlink(missing_ok=True)  # first, so that what a crash leaves is never used
            shutil.rmtree(entry, ignore_errors=True)
            sizes.pop(entry, None)


@contextlib.asynccontextmanager
async def building(entry: Path, name: str, options: SandboxOptions) -> AsyncIterator[None]:
    """Lets one worker at a time in. Look again whether the image is built."""
    opening_log.info("%s: building its image, or waiting for a worker that does", name)
    lock = Lock(entry / "lock")
    try:
        with _stopping(opening_deadline.get()), lock:
            await lock.wait_until_alone()
            async with asyncio.timeout(options.build_timeout):
                yield
    except TimeoutError:
        raise BrokerError(f"{name}: its build took over {options.build_timeout:g} s. Raise --build-timeout.") from None


def digest_of(context: Path, dockerfile: str) -> str:
    digest = hashlib.sha256(os.fsencode(dockerfile))
    for path in sorted(context.rglob("*")):
        digest.update(b"\0" + bytes(path.relative_to(context)) + b"\0")
        if path.is_symlink():
            digest.update(bytes(path.readlink()))
        if path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
            digest.update(b"x" if os.access(path, os.X_OK) else b"-")
    return digest.hexdigest()


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:24]


@contextlib.contextmanager
def _stopping(clock: asyncio.Timeout | None) -> Iterator[None]:
    deadline = clock.when() if clock else None
    if clock is None or deadline is None or clock.expired():
        yield
        return
    now = asyncio.get_running_loop().time
    left = deadline - now()
    clock.reschedule(None)
    try:
        yield
    finally:
        clock.reschedule(now() + left)


def _size_of(entry: Path) -> int:
    return sum(os.lstat(f"{folder}/{name}").st_size for folder, _, names in os.walk(entry) for name in names)
