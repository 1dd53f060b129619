"""A source as users name it: what kind it is, what to call its bundle, and how to tell two copies apart.

The broker reads specs without importing any source's own packages; only a worker loads them.
"""

import hashlib
import importlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from urllib.parse import urlsplit

from broker.console.proxies import exempt_loopback
from broker.console.text import describe
from broker.episodes import BrokerError
from broker.sources.agentenv_extra import require_agentenv
from broker.sources.modules import find_module_file, import_from_snapshot
from broker.sources.protocol import Source


class SourceKind(Enum):
    AGENTENV = auto()
    OPENENV = auto()
    GYM = auto()
    PYTHON = auto()


_PREFIXES = {
    ("http://", "https://"): SourceKind.OPENENV,
    ("gym+http://", "gym+https://"): SourceKind.GYM,
    ("python:",): SourceKind.PYTHON,
}
INCIDENTAL = frozenset({"__pycache__", ".git", ".venv"})


def files_in(folder: Path) -> list[Path]:
    """The files that make a bundle what it is."""
    return [p for p in sorted(folder.rglob("*")) if p.is_file() and INCIDENTAL.isdisjoint(p.relative_to(folder).parts)]


@dataclass(frozen=True)
class SourceSpec:
    source: str
    sandbox: str = ""
    reward: str = ""
    episode_api: bool = False
    sandbox_wait: float = field(default=0.0, compare=False)
    """Seconds for which the broker's timeouts may keep a sandbox waiting, on top of its episode's play."""
    snapshot: str = field(default="", compare=False)
    """The copy that is read in place of the source's folder or module."""

    def __post_init__(self) -> None:
        if os.path.expanduser(self.source).startswith("~"):
            raise BrokerError(f'"{self.source}" is in the home of a user who does not exist. Correct the path.')

    @property
    def kind(self) -> SourceKind:
        lowered = self.source.lower()
        return next((kind for starts, kind in _PREFIXES.items() if lowered.startswith(starts)), SourceKind.AGENTENV)

    @property
    def folder(self) -> Path | None:
        """The bundle's folder, unless it is an installed name or another kind of source."""
        path = os.path.expanduser(self.snapshot or self.source)  # unlike pathlib's, these raise nothing for odd text
        return Path(path).resolve() if self.kind is SourceKind.AGENTENV and os.path.isdir(path) else None

    def bundle_folder(self) -> Path | None:
        """As `folder`, but an installed bundle is looked up too, which imports AgentEnv."""
        if self.folder or self.kind is not SourceKind.AGENTENV:
            return self.folder
        from broker.sources.agentenv.bundle import locate

        folder, _ = locate(self.source)
        return folder

    @property
    def default_name(self) -> str:
        match self.kind:
            case SourceKind.AGENTENV:
                name = (self.folder or Path(self.source)).name
            case SourceKind.PYTHON:
                name = self.source.rpartition(":")[2]
            case _:
                name = self._first_host()
        return re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)

    def _first_host(self) -> str:
        try:
            return urlsplit(self.source.split(",")[0]).netloc.rpartition("@")[2]
        except ValueError:
            shown = self.source.rpartition("@")[2]
            raise BrokerError(f'"{shown}" is not a server\'s address. Write it as http://HOST:PORT.') from None

    def digest(self) -> str:
        """A hash of the files that decide this source's scores, or "" when they are not on this host."""
        return self.digest_of(self.file_hashes())

    def file_hashes(self) -> dict[str, bytes]:
        """Of each file that the digest covers, by its path in the source."""
        if self.kind is SourceKind.PYTHON:
            module = self.module_file()
            return {module.name: _hash_of(Path(self.snapshot or module))}
        folder = self.folder
        return {str(path.relative_to(folder)): _hash_of(path) for path in files_in(folder)} if folder else {}

    def digest_of(self, hashes: Mapping[str, bytes]) -> str:
        if self.kind is SourceKind.PYTHON:
            return b"".join(hashes.values()).hex()
        listing = b"".join(os.fsencode(path) + b"\0" + each for path, each in hashes.items())
        return hashlib.sha256(listing).hexdigest() if self.folder else ""

    def module_file(self) -> Path:
        """The file of a `python:` source's module, which may be in the working directory."""
        module, _ = self.python_names()
        return find_module_file(module)

    def load(self, scratch: Path) -> Source:
        """The source, not yet open. It keeps its files under `scratch`, which is removed even after a crash."""
        exempt_loopback()
        match self.kind:
            case SourceKind.PYTHON:
                return self._load_python()
            case SourceKind.OPENENV:
                from broker.sources.openenv import OpenEnvSource

                return OpenEnvSource(self.source, self.reward)
            case SourceKind.GYM:
                from broker.sources.gym import GymSource

                return GymSource(self.source)
            case SourceKind.AGENTENV:
                require_agentenv(self.source)
                from broker.sources.agentenv import AgentEnvSource

                return AgentEnvSource(
                    self.snapshot or self.source,
                    self.sandbox,
                    self.reward,
                    scratch,
                    episode_api=self.episode_api,
                    sandbox_wait=self.sandbox_wait,
                )

    def load_error(self, error: BaseException) -> BrokerError:
        fix = "Correct that; `serve --log-level debug` shows the traceback."
        return BrokerError(f"opening {self.source} raised {describe(error).rstrip('.')}. {fix}")

    def python_names(self) -> tuple[str, str]:
        _, module, attribute = [*self.source.split(":", 2), ""][:3]
        if not module or not attribute:
            raise BrokerError(f'"{self.source}" is not a Python source. Write it as python:module:attribute.')
        return module, attribute

    def _load_python(self) -> Source:
        file = self.module_file()
        module, attribute = self.python_names()
        if self.snapshot:
            import_from_snapshot(module, file, Path(self.snapshot))
        try:
            found = getattr(importlib.import_module(module), attribute, None)
            source = found() if callable(found) else found
        except BrokerError:
            raise
        except BaseException as error:  # an import may exit, or raise anything at all
            raise self.load_error(error) from error
        if not isinstance(source, Source):
            raise BrokerError(
                f'"{attribute}" in module "{module}" is not a source. '
                "Name a broker.sources.Source, or a class or function that makes one."
            )
        return source


def _hash_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
