"""The bundle that a facade plays: the one that it was given, or else the first that was its broker's only one.

A choice holds for the facade's life, in all its processes, whatever bundles the broker has later.
"""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from broker.episodes import choose_bundle


class BundleChoice:
    def __init__(self, name: str, shared: Path | None = None) -> None:
        """At `shared`, the first process to choose leaves the name as a symbolic link, which is made in one step."""
        self._name = name
        self._shared = shared

    def name(self) -> str:
        """Empty until a process has chosen. A seed then leaves the choice to the broker."""
        if not self._name and self._shared:
            with contextlib.suppress(OSError):
                self._name = os.readlink(self._shared)
        return self._name

    def choose(self, served: Collection[str]) -> str:
        """Raises `BrokerError` if none has been chosen, and the broker has several."""
        if self.name():
            return self._name
        only = choose_bundle("", served)
        if self._shared:
            with contextlib.suppress(OSError):  # another process came first
                self._shared.symlink_to(only)
        self._name = self.name() or only
        return self._name
