"""From the command line, the variables and the config to `Settings`. Everything is checked before it is used."""

import argparse
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from broker.console.options import config_path, read_options, split_address
from broker.episodes import BrokerError
from broker.sandbox import CONTAINER, FORK
from broker.sandbox.options import Limits
from broker.settings.options import AGENTENV_WORKERS, BrokerOptions, BundleOptions, BundleTable, ServeOptions
from broker.sources.python.modules import check_script
from broker.sources.spec import SourceKind, SourceSpec

_BUNDLE_NAME = re.compile(r"[^=/:]+")


class _Need(NamedTuple):
    """What some settings need in order to have an effect."""

    settings: tuple[str, ...]
    what: str
    is_met: Callable[[BundleTable, BrokerOptions], bool]


def _is(table: BundleTable, *kinds: SourceKind) -> bool:
    return table.spec.kind in kinds


def _has_shell(table: BundleTable) -> bool:
    """A Python class may name an image, which only its worker learns."""
    return _is(table, SourceKind.HARBOR, SourceKind.PYTHON)


def _plays_in(table: BundleTable, *sandboxes: str) -> bool:
    """A shell is always in a container."""
    return _has_shell(table) or (_is(table, SourceKind.AGENTENV) and table.sandbox in sandboxes)


_NEEDS = (
    _Need(
        ("sandbox",),
        "an AgentEnv bundle",
        lambda table, _: (
            _is(table, SourceKind.AGENTENV) or (_is(table, SourceKind.HARBOR) and table.sandbox == CONTAINER)
        ),
    ),
    _Need(("episode_api",), "an AgentEnv bundle", lambda table, _: _is(table, SourceKind.AGENTENV)),
    _Need(("command_timeout",), "a source with a shell", lambda table, _: _has_shell(table)),
    _Need(
        ("network", "build_timeout", "cache_size"),
        "--sandbox container or fork",
        lambda table, _: _plays_in(table, CONTAINER, FORK),
    ),
    _Need((*Limits.model_fields, "layer_dir"), "--sandbox container", lambda table, _: _plays_in(table, CONTAINER)),
    _Need(
        ("reward",),
        "an AgentEnv bundle, an OpenEnv server or Harbor's tasks",
        lambda table, _: _is(table, SourceKind.AGENTENV, SourceKind.OPENENV, SourceKind.HARBOR),
    ),
    _Need(("replay_attempts", "replay_timeout"), "--replay", lambda table, _: "replay" in table.model_fields_set),
    _Need(
        ("max_workers", "ray_slots", "ray_cpus", "ray_memory", "ray_resources"),
        "--ray",
        lambda _, options: bool(options.ray),
    ),
)


@dataclass(frozen=True)
class Settings:
    options: ServeOptions
    bundles: dict[str, BundleTable]
    """Each with the broker's own settings filled in."""


def read_settings(arguments: argparse.Namespace) -> Settings:
    options = read_options(ServeOptions, arguments)
    shared = options.model_dump(include=set(BundleOptions.model_fields), exclude_unset=True)
    path = config_path(arguments)
    bundles = {
        name: _table(shared | table.model_dump(exclude_unset=True), path.parent if path else Path())
        for name, table in options.bundles.items()
    }
    for given in arguments.sources:
        name, named, source = given.partition("=")
        if not (named and _BUNDLE_NAME.fullmatch(name)):
            name, source = SourceSpec(given).default_name, given
        if not source.strip() or not name:
            raise BrokerError(f'"{given}" is not a source. Write SOURCE or NAME=SOURCE.')
        if name in bundles:
            raise BrokerError(f'two bundles are named "{name}". Name them apart with NAME=SOURCE.')
        bundles[name] = _table(shared | {"source": source}, Path())
    if not bundles:
        raise BrokerError("there is nothing to serve. Give a SOURCE, or a --config with a [bundles.NAME] table.")
    bundles = _fitted(bundles, options)
    for name, table in bundles.items():
        if table.spec.kind is SourceKind.AGENTENV and not options.ray and "workers" not in table.model_fields_set:
            more = dict(table) | {"workers": AGENTENV_WORKERS}  # as a default, so that they may still grow
            bundles[name] = BundleTable.model_construct(table.model_fields_set, **more)
        if table.max_workers is not None and table.max_workers < table.workers:
            raise BrokerError(f'bundle "{name}" has more workers than max-workers. Raise max-workers.')
    if options.hand_over:
        _check_hand_over(options, bundles)
    return Settings(options, bundles)


def _fitted(bundles: dict[str, BundleTable], options: ServeOptions) -> dict[str, BundleTable]:
    """A setting of the broker's serves the bundles that it fits. One that would have no effect is refused."""
    if options.advertise and not options.ray:
        raise _no_effect("advertise", "--ray")
    fitted = dict(bundles)
    for need in _NEEDS:
        unfit = [name for name, table in bundles.items() if not need.is_met(table, options)]
        for setting in need.settings:
            default = BundleOptions.model_fields[setting].default
            if getattr(options, setting) != default and len(unfit) == len(bundles):
                raise _no_effect(setting, need.what)
            for name in unfit:
                if getattr(options.bundles.get(name), setting, default) != default:
                    raise _no_effect(setting, need.what, f' on bundle "{name}"')
                if getattr(fitted[name], setting) != default:
                    fitted[name] = fitted[name].model_copy(update={setting: default})
    return fitted


def _no_effect(setting: str, needed: str, where: str = "") -> BrokerError:
    return BrokerError(f"{setting.replace('_', '-')} would have no effect{where}, since it needs {needed}. Remove it.")


def _check_hand_over(options: ServeOptions, bundles: dict[str, BundleTable]) -> None:
    if not options.journal:
        raise BrokerError("--hand-over leaves episodes in the journal. Drop --no-journal, or --hand-over.")
    if not split_address(options.listen)[1]:
        raise BrokerError("with --hand-over, clients must find the next broker on the same port. Give one in --listen.")
    if options.ray and not all(table.replay for table in bundles.values()):
        raise BrokerError("Ray workers end with their broker, so --hand-over would lose episodes. Add --replay.")


def checked_source(source: str, base: Path) -> str:
    """A folder is found from `base` and named in full, so that workers find it wherever they start."""
    spec = SourceSpec(source)
    if spec.script:
        script = Path(os.path.abspath(base / spec.script))
        check_script(script)
        return spec.at(script).source
    if spec.kind not in (SourceKind.AGENTENV, SourceKind.HARBOR):
        return source
    folder = base / Path(spec.path).expanduser()
    if spec.kind is SourceKind.HARBOR and not (spec.path and os.path.isdir(folder)):
        raise BrokerError(f'"{source}" names no folder. Write harbor:PATH, for a task\'s folder or a folder of tasks.')
    if spec.kind is SourceKind.AGENTENV and _holds_harbors_tasks(folder):
        raise BrokerError(f"{folder} holds Harbor's tasks. Write it as harbor:{source}.")
    if os.path.isdir(folder):
        return spec.at(folder.resolve()).source
    if "://" in source:
        raise BrokerError(f'"{source}" is not a source. A URL starts with http://, https:// or gym+http://.')
    if os.path.exists(folder) or source.startswith((".", "/", "~")):
        raise BrokerError(f"there is no folder {folder}. Give the path of a bundle's folder, which holds tasks/.")
    return source


def _holds_harbors_tasks(folder: Path) -> bool:
    has_config = any(any(folder.glob(f"{depth}task.toml")) for depth in ("", "*/", "*/*/"))
    return has_config and not any(folder.glob("tasks/*.json"))


def _table(values: dict[str, Any], base: Path) -> BundleTable:
    return BundleTable.model_validate(values | {"source": checked_source(values["source"], base)})
