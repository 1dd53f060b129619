"""A source with no snapshot is read where it is. Nothing shields it from an edit, so no score stands after one.

Its files are looked at after every scoring. Their times tell even of an edit that has been undone. The worker may have
read the edit, so it then scores nothing more, and is replaced by one that the broker checks against the version.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Self

from broker.episodes import EpisodeFailed, Kind
from broker.sources.spec import SourceKind, SourceSpec, paths_in

Stamps = dict[str, tuple[int, ...]]


class InPlace:
    def __init__(self, spec: SourceSpec, on_edit: Callable[[str], None]) -> None:
        """Make it before the files are read."""
        self.spec = spec
        self._on_edit = on_edit
        self._folder = spec.folder
        self._modules = [] if self._folder else [os.path.abspath(file) for file in spec.files().values()]
        self._stamps = self._read_stamps()
        self._edited = ""
        self._looking = asyncio.Lock()
        self._looks_begun = 0
        self._last_look_ended = 0

    @classmethod
    def of(cls, spec: SourceSpec, on_edit: Callable[[str], None]) -> Self | None:
        """None for a server, which has no files here."""
        if spec.kind is SourceKind.PYTHON:
            return cls(spec, on_edit)
        folder: Path | None = None
        with contextlib.suppress(Exception):  # opening the source says what is wrong with its name
            folder = spec.bundle_folder()
        return cls(spec.at(folder), on_edit) if folder else None

    async def refuse_if_edited(self) -> None:
        """All who wait share the next look, so a batch of any size costs two."""
        begun_before = self._looks_begun
        async with self._looking:
            if not self._edited and self._last_look_ended <= begun_before:
                self._looks_begun += 1
                self._edited = await asyncio.to_thread(self._find_edit)
                self._last_look_ended = self._looks_begun
        if self._edited:
            cause = f"{self._edited} was changed while it was served in place. Undo that, or reload the broker."
            self._on_edit(cause)
            raise EpisodeFailed(Kind.LOST, cause)

    def _find_edit(self) -> str:
        return min((path for path, _ in self._read_stamps().items() ^ self._stamps.items()), default="")

    def _read_stamps(self) -> Stamps:
        stamps: Stamps = {}
        for path in paths_in(self._folder) if self._folder else self._modules:
            with contextlib.suppress(OSError):  # it has just gone, or is a link to nothing
                found = os.stat(path)
                stamps[path] = (found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        return stamps
