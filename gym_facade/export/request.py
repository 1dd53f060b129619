"""What is to be exported: one source, or all the bundles of a broker's config."""

import argparse
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from broker.console.options import add_flags
from broker.episodes import BrokerError
from broker.settings.options import BundleOptions, ServeOptions, SourceOptions
from broker.settings.reading import read_settings
from broker.sources.spec import SourceKind, SourceSpec
from gym_facade.export import source
from gym_facade.export.options import ExportOptions, server_name
from gym_facade.export.own_broker import flags_for
from gym_facade.export.seeds import NOT_SEEDED

_FOR_A_LOOK = {*SourceOptions.model_fields, "capacity", "deploy_timeout", "call_timeout"}
"""The settings of a bundle that a broker needs to learn its tasks and tools."""
_OF_A_SHARED_BROKER = {
    *("listen", "web", "state_dir", "insecure", "hand_over"),
    *("token_file", "worker_token_file", "admin_token_file", "tls_cert", "tls_key", "tls_ca"),
}
"""A server's own broker is private to one run, and several may share a host."""


@dataclass(frozen=True)
class Wanted:
    spec: SourceSpec
    settings: dict[str, Any]
    """For a broker that is started to look at it."""
    name: str = ""
    """Its name in a config."""
    weight: float | None = None
    is_seeded: bool = False
    """Its rows are the seeds of `--tasks`."""


@dataclass(frozen=True)
class Config:
    """A broker's, as the exported server's own broker will have it."""

    name: str
    settings: dict[str, Any]
    bundles: dict[str, dict[str, Any]]
    left_out: list[str]


@dataclass(frozen=True)
class Request:
    wanted: list[Wanted]
    config: Config | None = None


def read_request(given: str, options: ExportOptions) -> Request:
    if options.replicas and not options.broker:
        raise BrokerError("each replica would run a pool of its own. Start one broker, and pass --broker too.")
    if (for_seeds := options.for_seeds()) and not options.tasks:
        raise BrokerError(f"--{next(iter(for_seeds))} is for the rows that --tasks writes. Pass --tasks N too.")
    if (for_learnable := options.for_learnable()) and not options.learnable:
        flag = next(iter(for_learnable)).replace("_", "-")
        raise BrokerError(f"--{flag} chooses tasks by their old rollouts. Name those with --learnable.")
    is_config = given.lower().endswith(".toml") and "://" not in given and not os.path.isdir(given)
    request = _of_config(Path(given), options) if is_config else _of_source(SourceSpec(given), options)
    if options.tasks and not any(wanted.is_seeded for wanted in request.wanted):
        raise BrokerError(f"{NOT_SEEDED}, and the source is no http:// address. Leave --tasks out.")
    return request


def _of_source(spec: SourceSpec, options: ExportOptions) -> Request:
    may_be_openenv = spec.kind is SourceKind.OPENENV or (options.broker and source.is_bare_name(spec))
    return Request([Wanted(spec, options.for_own_broker(), is_seeded=bool(options.tasks and may_be_openenv))])


def _of_config(path: Path, options: ExportOptions) -> Request:
    """The export's flags for a broker are read as `serve` would read them beside the config."""
    parser = argparse.ArgumentParser()
    add_flags(parser, ServeOptions)
    parser.set_defaults(sources=[])
    settings = read_settings(parser.parse_args([f"--config={path}", *flags_for(options.for_own_broker())]))
    if settings.options.ray and not options.broker:
        raise BrokerError(f"{path} has workers on Ray. Serve it with `episode-broker serve`, and export with --broker.")
    _check_names(list(settings.bundles))
    wanted = [
        Wanted(
            SourceSpec(table.source),
            table.model_dump(mode="json", include=_FOR_A_LOOK, exclude_defaults=True),
            name,
            table.weight,
            is_seeded=bool(options.tasks) and table.spec.kind is SourceKind.OPENENV,
        )
        for name, table in settings.bundles.items()
    ]
    given: dict[str, Any] = {"mode": "json", "exclude_unset": True, "exclude_none": True}
    own = settings.options.model_dump(exclude={*BundleOptions.model_fields, "bundles"}, **given)
    kept = {name: value for name, value in own.items() if name not in _OF_A_SHARED_BROKER}
    bundles = {name: table.model_dump(exclude={"weight"}, **given) for name, table in settings.bundles.items()}
    return Request(wanted, Config(path.stem, kept, bundles, sorted(own.keys() - kept.keys())))


def _check_names(bundles: list[str]) -> None:
    [(name, count)] = Counter(map(server_name, bundles)).most_common(1)
    if count > 1:
        raise BrokerError(f'{count} bundles would be "{name}" to Gym. Name them apart in letters, digits, _ and -.')
