"""Many files at once: into a sandbox, and out of one as a layer for another."""

import contextlib
import marshal
import os
from collections.abc import Collection, Iterator

from ...linux.forker import Request
from . import HOSTS_ERRORS
from .commands import enter, make_way_to

_DEEPEST = 256
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def put(request: Request) -> None:
    """As the sandbox's root. Its further descriptor holds each `File`'s fields."""
    enter(request)
    with open(request.descriptors[2], "rb") as listed:
        while listed.peek(1):
            path, content, mode = marshal.load(listed)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            if content is not None:
                make_way_to(path)
                with open(path, "xb") as file:
                    os.fchmod(file.fileno(), mode)
                    file.write(content)


def copy_changes(request: Request) -> None:
    """Each file is a hard link, so a copy takes no room, and little time."""
    asked = request.message
    os.mkdir(asked["name"])
    _link_all(os.open(f"{asked['of']}/changes", _FOLDER), os.open(asked["name"], _FOLDER), _DEEPEST, asked["without"])


def _link_all(source: int, target: int, depth: int, without: Collection[str] = ()) -> None:
    for entry in list(os.scandir(source)):
        if entry.name in without:
            continue
        try:
            if not entry.is_dir(follow_symlinks=False):
                os.link(entry.name, entry.name, src_dir_fd=source, dst_dir_fd=target, follow_symlinks=False)
            elif depth:
                _copy_folder(entry.name, source, target, depth - 1)
        except OSError as error:  # the sandbox's processes may be at work on it
            if error.errno in HOSTS_ERRORS:
                raise


def _copy_folder(name: str, source: int, target: int, depth: int) -> None:
    with _opened(name, source) as original:
        os.mkdir(name, dir_fd=target)
        with _opened(name, target) as copy:
            _link_all(original, copy, depth)
            found = os.fstat(original)
            os.chown(copy, found.st_uid, found.st_gid)
            os.chmod(copy, found.st_mode)
            os.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))
            for attribute in os.listxattr(original):  # one says that it hides the image's folder
                os.setxattr(copy, attribute, os.getxattr(original, attribute))


@contextlib.contextmanager
def _opened(name: str, parent: int) -> Iterator[int]:
    folder = os.open(name, _FOLDER, dir_fd=parent)
    try:
        yield folder
    finally:
        os.close(folder)
