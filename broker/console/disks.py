"""Whether a disk has room, and where to write when a state folder's has none.

A folder's spares are on the host's temporary disks. They are named after it, so the next process finds them too.
"""

import contextlib
import errno
import hashlib
import os
import stat
from pathlib import Path

from broker.episodes import MIB

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MIN_FREE_BYTES = 32 * MIB
MIN_FREE_INODES = 1000
_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")


def temporary_folders() -> list[Path]:
    names = dict.fromkeys([os.environ.get("TMPDIR", ""), *_TEMPORARY])
    return [Path(name).absolute() for name in names if os.path.isdir(name)]


def is_full(folder: Path) -> bool:
    """Whether its disk has too few bytes or inodes left to work in."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    # A file system that does not count one of them gives a total of 0.
    lacks_bytes = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < MIN_FREE_BYTES
    lacks_inodes = disk.f_files > 0 and disk.f_favail < MIN_FREE_INODES
    return lacks_bytes or lacks_inodes


def has_room(folder: Path) -> bool:
    """Whether files can be written in it, or in the folder where it would be made."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK) and not is_full(nearest)


def is_private(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except (OSError, ValueError):
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and status.st_mode & 0o777 == 0o700


def spares_of(folder: Path) -> list[Path]:
    """Best first. They need not exist."""
    name = hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:16]
    return [base / f"episode-broker-spare-{os.getuid()}-{name}" for base in temporary_folders()]


def spares_in_use(folder: Path) -> list[Path]:
    return [spare for spare in spares_of(folder) if is_private(spare)]


def make_spare(spare: Path) -> None:
    """Its name can be guessed, so one that another user has made is refused."""
    spare.mkdir(mode=0o700, exist_ok=True)
    if not is_private(spare):
        raise PermissionError(errno.EACCES, "it is not private", str(spare))


def remove_empty_spares(folder: Path) -> None:
    for spare in spares_in_use(folder):
        with contextlib.suppress(OSError):
            spare.rmdir()
