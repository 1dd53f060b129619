"""A version of a bundle: its source's files and the settings that decide its scores. Equal ones have one name."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from broker.sources.spec import SourceKind, SourceSpec

_PIECE_BYTES = 65536


@dataclass(frozen=True)
class Version:
    spec: SourceSpec
    digest: str = ""
    """What a worker tells its broker: a hash of the folder or of the named module, or "" if there is neither."""
    files: Mapping[str, bytes] = field(default_factory=dict, compare=False)
    """Each file's hash, by its path in the source."""
    other_modules: str = ""
    """A digest of a `python:` source's own modules besides the named one, if it has any."""

    @classmethod
    def read(cls, spec: SourceSpec) -> Self:
        files = {name: _hash_of_file(path) for name, path in spec.files().items()}
        if spec.kind is not SourceKind.PYTHON:
            return cls(spec, _digest_of(files.items()) if spec.folder else "", files)
        (_, named), *others = files.items()
        return cls(spec, named.hex(), files, _digest_of(others) if others else "")

    def is_part_of(self, found: Self) -> bool:
        """Its snapshot is an earlier release's, which has only the named module, and that has not been edited."""
        return (
            self.spec.kind is SourceKind.PYTHON and self.spec.snapshot.endswith(".py") and self.digest == found.digest
        )

    @cached_property
    def name(self) -> str:
        spec = self.spec
        sandbox = spec.sandbox + spec.sandbox_options
        return _hash(spec.source, sandbox, spec.reward, spec.episode_api, self.digest + self.other_modules)[:12]

    @cached_property
    def fingerprint(self) -> str:
        """All that a broker without versions wrote of it in the journal."""
        return _hash(self.spec.source, self.spec.reward, self.digest)[:16]


def _hash_of_file(path: Path) -> bytes:
    """`hashlib.file_digest` makes a large buffer for each, and most files are small."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while piece := file.read(_PIECE_BYTES):
            digest.update(piece)
    return digest.digest()


def _digest_of(hashes: Iterable[tuple[str, bytes]]) -> str:
    return hashlib.sha256(b"".join(os.fsencode(path) + b"\0" + each for path, each in hashes)).hexdigest()


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
