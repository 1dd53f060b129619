"""The SOURCE argument, as a server that starts in another folder, on another day, must name it."""

import os
import re
from pathlib import Path

from broker.episodes import BrokerError
from broker.sources.spec import SourceKind, SourceSpec

_SECRET = re.compile(r"://[^/]*@|\?")
_NAMED = re.compile(r"[^=/:]+=")


def is_bare_name(spec: SourceSpec) -> bool:
    """A bundle's name on a broker, or an installed bundle's."""
    return spec.kind is SourceKind.AGENTENV and not spec.folder and "/" not in spec.source


def is_installed(spec: SourceSpec) -> bool:
    """Whether it lives in a Python package, which only the user can name."""
    if spec.kind is SourceKind.PYTHON:
        return not (spec.script or _is_in_working_directory(spec))
    return spec.kind is SourceKind.AGENTENV and not spec.folder


def in_full(spec: SourceSpec) -> str:
    if not spec.folder and _NAMED.match(spec.source):
        raise BrokerError("export takes a SOURCE without NAME=. Name the server with --name.")
    return spec.at(spec.folder).source if spec.folder else spec.source


def block_keys(spec: SourceSpec, root: Path, server: Path) -> dict[str, str]:
    """How the block of the server in that folder names it."""

    def place(path: Path) -> str:
        if path.is_relative_to(root):  # so that it moves with the root
            return os.path.join(".", os.path.relpath(path, server))
        return str(path)

    if spec.kind in (SourceKind.OPENENV, SourceKind.GYM) and _SECRET.search(spec.source):
        raise BrokerError(
            "the source's URL may hold a secret, and none is ever exported. "
            "Serve it with `episode-broker serve`, and export with --broker."
        )
    if spec.folder:
        return {"source": spec.at(place(spec.folder)).source}
    if spec.script:
        return {"source": spec.at(place(Path(os.path.abspath(spec.script)))).source}
    if spec.kind is SourceKind.PYTHON and _is_in_working_directory(spec):
        return {"source": spec.source, "source_dir": place(Path.cwd())}
    return {"source": spec.source}


def _is_in_working_directory(spec: SourceSpec) -> bool:
    module, _ = spec.python_names()
    package = module.partition(".")[0]
    return os.path.isdir(package) or os.path.isfile(f"{package}.py")
