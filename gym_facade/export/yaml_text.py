"""YAML for Gym and NeMo RL, which read it with OmegaConf. What users wrote stays text."""

from collections.abc import Mapping
from typing import Any

import yaml

from broker.episodes import BrokerError

MISSING = "???"
"""How OmegaConf writes a value that the user must give."""


class _Quoted(str):
    """OmegaConf takes more plain words for numbers than YAML does."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_representer(_Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text), '"'))


def dump(table: Mapping[str, Any]) -> str:
    return yaml.dump(table, Dumper=_Dumper, sort_keys=False, width=4096)


def literal(value: Any) -> Any:
    """A user's value, or a table of them, such that OmegaConf gives it back unchanged."""
    if isinstance(value, dict):
        return {key: literal(inner) for key, inner in value.items()}
    if not isinstance(value, str):
        return value
    if "${" in value or value == MISSING:
        raise BrokerError(f'Gym would not read "{value}" in its config as text. Rename it without "${{" or "???".')
    return _Quoted(value)
