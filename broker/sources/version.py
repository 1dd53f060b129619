"""A version of a bundle: its source's files and the settings that decide its scores. Equal ones have one name."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from broker.sources.spec import SourceSpec


@dataclass(frozen=True)
class Version:
    spec: SourceSpec
    digest: str = ""
    files: Mapping[str, bytes] = field(default_factory=dict, compare=False)
    """Each file's hash, by its path in the source."""

    @classmethod
    def read(cls, spec: SourceSpec) -> Self:
        files = spec.file_hashes()
        return cls(spec, spec.digest_of(files), files)

    @cached_property
    def name(self) -> str:
        spec = self.spec
        return _hash(spec.source, spec.sandbox, spec.reward, spec.episode_api, self.digest)[:12]

    @cached_property
    def fingerprint(self) -> str:
        """All that a broker without versions wrote of it in the journal."""
        return _hash(self.spec.source, self.spec.reward, self.digest)[:16]


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
