"""What a Dockerfile makes, as a folder on this host."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Image:
    """Never changed once it is built, so any number of workers may share it."""

    files: Path
    """What the recipe put into the container: `files/app/server.py` is `/app/server.py` there."""
    python: Path
    """The interpreter of the image's own virtual environment, which holds what the recipe installed."""
    workdir: str
    """An absolute path in the container."""
    variables: Mapping[str, str]
    """From `ENV`."""
    arguments: tuple[str, ...]
    """What follows `python` in the command, such as `("-m", "package.server")`."""
