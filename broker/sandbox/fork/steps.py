"""What a Dockerfile asks to have done. Paths are the container's, and `build` maps them to the image's folder."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from broker.episodes import BrokerError


class CannotFollow(Exception):
    """Why an instruction cannot be honoured, and how to change it. Its `Line` makes an error of that."""


@dataclass(frozen=True)
class Line:
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def error(self, cause_and_fix: object) -> BrokerError:
        return BrokerError(f"{self}: {cause_and_fix}, or use --sandbox container.")


@dataclass(frozen=True)
class Copy:
    sources: tuple[str, ...]
    """Patterns, relative to the build context."""
    target: PurePosixPath
    into_folder: bool
    mode: int | None = None
    unpacks: bool = False
    """Docker's `ADD` unpacks an archive, whatever its name."""


@dataclass(frozen=True)
class Install:
    arguments: tuple[str | PurePosixPath, ...]
    """Of `uv pip install`."""
    folder: PurePosixPath
    variables: Mapping[str, str]


@dataclass(frozen=True)
class FileCommand:
    """`mkdir`, `rm` or the like, which the host's own program carries out."""

    words: tuple[str | PurePosixPath, ...]


Step = Copy | Install | FileCommand


def resolved(folder: PurePosixPath, path: str) -> PurePosixPath:
    """Absolute, and without `..`, so that it cannot lead out of the image."""
    return PurePosixPath("/", posixpath.normpath(folder / path).lstrip("/"))


def make_folder(path: PurePosixPath) -> FileCommand:
    return FileCommand(("mkdir", "-p", path))
