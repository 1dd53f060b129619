"""What a reload changes, in words: one line for each bundle, job or setting of the broker's own."""

from collections.abc import Iterable, Iterator, Mapping

from broker.console.options import Options
from broker.settings.options import BrokerOptions, BundleOptions, JobTable
from broker.settings.reading import Settings
from broker.sources.versions.version import Version

_FILES_NAMED = 5


def changes(
    old: Settings, new: Settings, old_versions: Mapping[str, Version], new_versions: Mapping[str, Version]
) -> list[str]:
    lines = list(_settings(old.options, new.options, BrokerOptions.model_fields))
    lines += [f'bundle "{name}": removed' for name in old.bundles if name not in new.bundles]
    for name, table in new.bundles.items():
        version = new_versions[name]
        if name not in old.bundles:
            lines.append(f'bundle "{name}": added, at version {version.name}')
            continue
        parts = [*_version(old_versions[name], version)]
        parts += _settings(old.bundles[name], table, BundleOptions.model_fields)
        if parts:
            lines.append(f'bundle "{name}": {"; ".join(parts)}')
    for name in old.options.jobs | new.options.jobs:
        before = old.options.jobs.get(name, JobTable())
        after = new.options.jobs.get(name, JobTable())
        if before != after:
            lines.append(f'job "{name}": {"; ".join(_settings(before, after, JobTable.model_fields))}')
    return lines


def _version(old: Version, new: Version) -> Iterator[str]:
    if old != new:
        yield f"version {old.name} -> {new.name}"
    if old.spec.source != new.spec.source:
        yield "another source"  # not shown, since a URL may hold a password
    yield from _files("changed", (path for path in old.files.keys() & new.files if old.files[path] != new.files[path]))
    yield from _files("added", new.files.keys() - old.files.keys())
    yield from _files("removed", old.files.keys() - new.files.keys())


def _files(verb: str, paths: Iterable[str]) -> Iterator[str]:
    ordered = sorted(paths)
    if ordered:
        more = f" and {len(ordered) - _FILES_NAMED} more" if len(ordered) > _FILES_NAMED else ""
        yield f"{verb} {', '.join(ordered[:_FILES_NAMED])}{more}"


def _settings(old: Options, new: Options, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        before = getattr(old, name)
        after = getattr(new, name)
        if before != after:
            yield f"{name.replace('_', '-')} {_shown(before)} -> {_shown(after)}"


def _shown(value: object) -> str:
    return "unset" if value in (None, "") else str(value)
