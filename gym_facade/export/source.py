"""The SOURCE argument, as a server that starts in another folder, on another day, must name it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from broker.episodes import BrokerError, choose_bundle

_URL = re.compile(r"(gym\+)?https?://", re.IGNORECASE)
_SECRET = re.compile(r"://[^/]*@|\?")
_NAMED = re.compile(r"[^=/:]+=")


@dataclass(frozen=True)
class Given:
    text: str
    folder: Path | None

    @classmethod
    def read(cls, text: str) -> Self:
        folder = os.path.expanduser(text)
        return cls(text, Path(folder).resolve() if os.path.isdir(folder) else None)

    @property
    def is_bare_name(self) -> bool:
        """A bundle's name on a broker, or an installed bundle's."""
        return not (self.folder or "/" in self.text or self._module)

    @property
    def extra(self) -> str:
        """The extra of ours that serving it needs."""
        return "" if _URL.match(self.text) or self._module else "agentenv"

    @property
    def needs_package(self) -> bool:
        """Whether it lives in a Python package that only the user can name."""
        return self.is_bare_name or bool(self._module and not self._is_local_module)

    @property
    def in_full(self) -> str:
        if not self.folder and _NAMED.match(self.text):
            raise BrokerError("export takes a SOURCE without NAME=. Name the server with --name.")
        return str(self.folder or self.text)

    def served_as(self, bundles: list[str]) -> str:
        """Its name among a broker's bundles: as it was given, or what a broker would call it by default."""
        if _URL.match(self.text):
            last = self.text.split("/")[2].rpartition("@")[2]
        else:
            last = self.folder.name if self.folder else self.text.rpartition(":")[2]
        default = re.sub(r"[^\w-]+", "_", last, flags=re.ASCII)
        return choose_bundle(self.text if self.text in bundles else default, bundles)

    def settings(self, root: Path, server: Path) -> dict[str, str]:
        """The keys of the server's block."""
        if _URL.match(self.text) and _SECRET.search(self.text):
            raise BrokerError(
                "the source's URL may hold a secret, and none is ever exported. "
                "Serve it with `episode-broker serve`, and export with --broker."
            )

        def place(path: Path) -> str:  # what is under the root moves with it
            return os.path.join(".", os.path.relpath(path, server)) if path.is_relative_to(root) else str(path)

        if self.folder:
            return {"source": place(self.folder)}
        return {"source": self.text} | ({"source_dir": place(Path.cwd())} if self._is_local_module else {})

    @property
    def _module(self) -> str:
        return self.text.split(":")[1].partition(".")[0] if self.text.lower().startswith("python:") else ""

    @property
    def _is_local_module(self) -> bool:
        return bool(self._module) and (os.path.isdir(self._module) or os.path.isfile(f"{self._module}.py"))
