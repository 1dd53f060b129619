"""Reads cgroups of either version. The two name their files differently, so a reader asks for both."""

from collections.abc import Iterator
from pathlib import Path

MOUNT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def folders(controller: str) -> Iterator[Path]:
    """Of this process's cgroup and of all above it, whose limits hold too. A container sees only the last."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, place = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = MOUNT / controller if controllers else MOUNT
            own = Path(place).relative_to("/")
            yield from (mount / each for each in (own, *own.parents))


def numbers(folder: Path, *files: str) -> list[int]:
    """Those in whichever of the files exist. "max" and -1, which mean no limit, are left out."""
    return [int(word) for file in files for word in _read(folder / file).split() if word.isdigit()]


def table(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, _read(file).splitlines())}


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except (FileNotFoundError, PermissionError):
        return ""
