"""A source as users name it: what kind it is, what to call its bundle, and which files are its own.

The broker reads specs without importing any source's own packages; only a worker loads them.
"""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, Self, cast
from urllib.parse import urlsplit

from packaging.specifiers import SpecifierSet

from broker.console.proxies import exempt_loopback
from broker.episodes import BrokerError, choose_bundle
from broker.sandbox.options import SandboxOptions
from broker.sources.classes.environment import Environment
from broker.sources.classes.mistakes import located
from broker.sources.max_steps import bundles_max_steps
from broker.sources.protocol import Source
from broker.sources.python import snapshot_importer
from broker.sources.python.modules import find_module_file, searching
from broker.sources.python.own_modules import modules_in_snapshot, own_modules
from broker.sources.python.seeding import seeded


class SourceKind(Enum):
    AGENTENV = auto()
    OPENENV = auto()
    GYM = auto()
    PYTHON = auto()
    HARBOR = auto()


_HARBOR = "harbor:"
_PREFIXES = {
    ("http://", "https://"): SourceKind.OPENENV,
    ("gym+http://", "gym+https://"): SourceKind.GYM,
    ("python:",): SourceKind.PYTHON,
    (_HARBOR,): SourceKind.HARBOR,
}
_SCRIPT = re.compile(r"(?P<file>.+\.py)(:(?P<attribute>\w+))?", re.DOTALL)
INCIDENTAL = frozenset({"__pycache__", ".git", ".venv"})
ACCEPTED_AGENTENV = SpecifierSet(">=0.9.1364,<0.10")
"""Wider than the `agentenv` extra, which installs only the version that the fast lane knows."""


def files_in(folder: Path) -> list[Path]:
    """The files that make a bundle what it is."""
    return list(map(Path, _files_as_text(folder)))


def _files_as_text(folder: Path) -> list[str]:
    """In the order of paths. A set of tasks has tens of thousands, for which pathlib would take seconds."""
    return sorted(filter(os.path.isfile, paths_in(folder)), key=lambda path: path.split("/"))


def paths_in(folder: Path) -> Iterator[str]:
    """As `files_in`, but quickly: in no order, and with whatever else is no folder."""
    for parent, folders, names in os.walk(folder):
        folders[:] = set(folders) - INCIDENTAL
        yield from (os.path.join(parent, name) for name in names if name not in INCIDENTAL)


@dataclass(frozen=True)
class SourceSpec:
    source: str
    sandbox: str = ""
    reward: str = ""
    episode_api: bool = False
    sandbox_wait: float = field(default=0.0, compare=False)
    """Seconds for which the broker's timeouts may keep a sandbox waiting, on top of its episode's play."""
    snapshot: str = field(default="", compare=False)
    """The copy that is read in place of the source's folder or modules."""
    sandbox_options: str = ""
    """As `SandboxOptions.sandbox_json` writes them."""

    def __post_init__(self) -> None:
        if os.path.expanduser(self.path or self.source).startswith("~"):
            raise BrokerError(f'"{self.source}" is in the home of a user who does not exist. Correct the path.')

    @property
    def kind(self) -> SourceKind:
        lowered = self.source.lower()
        unprefixed = SourceKind.PYTHON if self.script else SourceKind.AGENTENV
        return next((kind for starts, kind in _PREFIXES.items() if lowered.startswith(starts)), unprefixed)

    @property
    def script(self) -> Path | None:
        """The file, if the source is written as FILE.py or FILE.py:NAME."""
        found = _SCRIPT.fullmatch(self.source)
        if not found or self.source.lower().startswith(sum(_PREFIXES, ())) or os.path.isdir(self.source):
            return None
        return Path(os.path.expanduser(found["file"]))

    @property
    def path(self) -> str:
        """As it was written, or "" for a kind of source that has none."""
        return {SourceKind.AGENTENV: self.source, SourceKind.HARBOR: self.source[len(_HARBOR) :]}.get(self.kind, "")

    def at(self, place: str | Path) -> Self:
        """The same source, in another place. That may be written as a source is."""
        moved = replace(self, source=str(place))
        if self.kind is SourceKind.HARBOR:
            return replace(self, source=_HARBOR + moved.path)
        if self.script and moved.source.endswith(".py"):
            return replace(self, source=":".join(filter(None, [moved.source, self.python_names()[1]])))
        return moved

    @property
    def folder(self) -> Path | None:
        """The bundle's folder, unless it is an installed name or another kind of source."""
        path = os.path.expanduser(self.snapshot or self.path)  # unlike pathlib's, these raise nothing for odd text
        return Path(path).resolve() if self.path and os.path.isdir(path) else None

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
            case SourceKind.AGENTENV | SourceKind.HARBOR:
                name = (self.folder or Path(self.path)).name
            case SourceKind.PYTHON:
                name = self.source.rpartition(":")[2] if not self.script else self.python_names()[1] or self.script.stem
            case _:
                name = self._first_host()
        return re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)

    def served_as(self, bundles: Collection[str]) -> str:
        """Its name among a broker's bundles: as it was given, or what a broker would call it by default."""
        return choose_bundle(self.source if self.source in bundles else self.default_name, bundles)

    def max_steps(self, task_ids: Collection[str]) -> int | None:
        """The most calls of the model that these tasks allow, if they say. It reads only a folder."""
        return bundles_max_steps(self.folder, task_ids) if self.folder and self.kind is SourceKind.AGENTENV else None

    def _first_host(self) -> str:
        try:
            return urlsplit(self.source.split(",")[0]).netloc.rpartition("@")[2]
        except ValueError:
            shown = self.source.rpartition("@")[2]
            raise BrokerError(f'"{shown}" is not a server\'s address. Write it as http://HOST:PORT.') from None

    def files(self) -> dict[str, Path]:
        """Those that decide this source's scores, by their paths in the source. A named module comes first."""
        if self.kind is SourceKind.PYTHON:
            module, _ = self.python_names()
            with searching(self.script):
                return modules_in_snapshot(module, Path(self.snapshot)) if self.snapshot else own_modules(module)
        folder = self.folder
        top = os.path.join(folder or "", "")
        return {path.removeprefix(top): Path(path) for path in _files_as_text(folder)} if folder else {}

    def module_file(self) -> Path:
        """The file of a `python:` source's module, which may be in the working directory."""
        module, _ = self.python_names()
        with searching(self.script):
            return find_module_file(module)

    def load(self, scratch: Path, broker_host: str = "localhost") -> Source:
        """The source, not yet open. It keeps its files under `scratch`, which is removed even after a crash."""
        exempt_loopback()
        options = SandboxOptions.model_validate_json(self.sandbox_options or "{}")
        match self.kind:
            case SourceKind.PYTHON:
                return self._as_source(self._import(), options, scratch, broker_host)
            case SourceKind.OPENENV:
                from broker.sources.openenv.source import OpenEnvSource

                return OpenEnvSource(self.source, self.reward)
            case SourceKind.GYM:
                from broker.sources.gym.source import GymSource

                return GymSource(self.source)
            case SourceKind.HARBOR:
                from broker.sources.harbor.source import HarborSource

                return HarborSource(self.folder or Path(self.path), self.reward, options, scratch, broker_host)
            case SourceKind.AGENTENV:
                _require_agentenv(self.source)
                from broker.sources.agentenv import AgentEnvSource

                return AgentEnvSource(
                    self.snapshot or self.source,
                    self.sandbox,
                    self.reward,
                    scratch,
                    episode_api=self.episode_api,
                    sandbox_wait=self.sandbox_wait,
                    options=options,
                    broker_host=broker_host,
                )

    def load_error(self, error: BaseException) -> BrokerError:
        fix = "Correct that; `serve --log-level debug` shows the traceback."
        return BrokerError(f"opening {self.source} raised {located(error).rstrip('.')}. {fix}")

    def python_names(self) -> tuple[str, str]:
        """The module and the attribute. A file need name none."""
        if script := self.script:
            return script.stem, self.source.rpartition(".py")[2].removeprefix(":")
        _, module, attribute = [*self.source.split(":", 2), ""][:3]
        if not module or not attribute:
            raise BrokerError(f'"{self.source}" is not a Python source. Write it as python:module:attribute.')
        return module, attribute

    def _import(self) -> object:
        """The source or the class that it names."""
        module, attribute = self.python_names()
        sys.path.append(os.getcwd())
        if self.script:
            sys.path.insert(0, os.path.abspath(self.script.parent))
        if os.path.isdir(self.snapshot):
            snapshot_importer.import_from(Path(self.snapshot))
        elif self.snapshot:  # a state folder of an earlier release holds only the named module
            [(path, file)] = self.files().items()
            snapshot_importer.import_one_from(file, path)
        try:
            with seeded() if self.script else contextlib.nullcontext():
                imported = importlib.import_module(module)
            found = getattr(imported, attribute, None) if attribute else _only_class_in(imported)
            return found() if callable(found) and not _is_class_of(found, Environment) else found
        except BrokerError:
            raise
        except BaseException as error:  # an import may exit, or raise anything at all
            raise self.load_error(error) from error

    def _as_source(self, found: Any, options: SandboxOptions, scratch: Path, broker_host: str) -> Source:
        if _is_class_of(found, Environment):
            from broker.sources.classes.source import ClassSource

            return ClassSource(found, options, scratch, broker_host)
        if not isinstance(found, Source):
            module, attribute = self.python_names()
            raise BrokerError(
                f'"{attribute}" in module "{module}" is not a source. '
                "Name a subclass of Environment, a broker.sources.Source, or a class or function that makes one."
            )
        return found


def _is_class_of(found: object, base: type) -> bool:
    return isinstance(found, type) and issubclass(found, base)


def _only_class_in(module: ModuleType) -> type:
    """Of those that it defines itself, and that no other there derives from."""
    own = {each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__}
    fit = [each for each in own if issubclass(each, Environment | Source)]
    names = sorted(each.__name__ for each in fit if own.isdisjoint(each.__subclasses__()))
    if not names:
        raise BrokerError(f"{module.__file__} defines no environment. Write `class Mine(Environment)` in it.")
    if len(names) > 1:
        raise BrokerError(f"{module.__file__} defines {' and '.join(names)}. Name one, as in FILE.py:{names[0]}.")
    return cast(type, getattr(module, names[0]))


def _require_agentenv(source: str) -> None:
    """Does not import AgentEnv, since a version that we do not accept may not bear that."""
    fix = 'Install this package again with its "agentenv" extra.'
    try:
        installed = metadata.version("agentenv-framework")
    except metadata.PackageNotFoundError:
        raise BrokerError(f'"{source}" is read as an AgentEnv bundle, and AgentEnv is not installed. {fix}') from None
    if not ACCEPTED_AGENTENV.contains(installed, prereleases=True):
        raise BrokerError(f"agentenv-framework is {installed}, and bundles need {ACCEPTED_AGENTENV}. {fix}")
