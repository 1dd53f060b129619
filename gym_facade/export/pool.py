"""How an export's servers come by their one broker: they dial a shared one, or the first runs one for them all."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from gym_facade.export import source
from gym_facade.export.names import BROKER_CONFIG, BROKER_REQUIREMENTS
from gym_facade.export.options import ExportOptions
from gym_facade.export.part import Part
from gym_facade.export.project import broker_requirements
from gym_facade.export.request import Config

_REST = "rest"
"""The component that takes whatever of a reward is in no other."""


class Pool:
    def __init__(
        self, parts: Sequence[Part], config: Config | None, options: ExportOptions, root: Path, folder: Path
    ) -> None:
        self._parts = parts
        self._config = config
        self._options = options
        self._sources = {} if options.broker else {p: source.block_keys(p.wanted.spec, root, folder) for p in parts}

    def files(self, package_url: str) -> dict[str, str]:
        if self._options.broker:
            return {}
        files = {BROKER_REQUIREMENTS: broker_requirements({part.wanted.spec.kind for part in self._parts}, package_url)}
        if self._config:
            tables = self._config.bundles
            bundles = {p.bundle: tables[p.bundle] | {"source": keys["source"]} for p, keys in self._sources.items()}
            files[BROKER_CONFIG] = tomli_w.dumps(self._config.settings | {"bundles": bundles})
        return files

    def block_of(self, part: Part) -> dict[str, Any]:
        """Its server's settings."""
        block = self._options.for_facade()
        if self._config or self._options.broker:
            block["bundle"] = part.bundle
        if len(self._parts) > 1:
            block["components"] = ",".join(self._components())
        if self._options.broker:
            return block
        if part is not self._parts[0]:
            return block | {"broker_of": self._parts[0].names.resources}
        own = {"broker_requirements": BROKER_REQUIREMENTS}
        if not self._config:
            return block | self._sources[part] | own | {"serve": self._options.for_own_broker()}
        besides_sources = {
            key: value for keys in self._sources.values() for key, value in keys.items() if key != "source"
        }
        return block | {"broker_config": BROKER_CONFIG} | besides_sources | own | {"serve": {}}

    def _components(self) -> list[str]:
        """NeMo RL cannot join groups whose components differ, so they are fixed before any verdict could tell more."""
        known = {name for part in self._parts for name in part.found.catalog.components}
        return [*sorted(name for name in known - {_REST} if "," not in name and name == name.strip()), _REST]
