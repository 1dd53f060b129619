"""The state folder's record of the versions in use, with their snapshots. Every method waits for the disk."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from broker.core.lifecycle.plans import Recorded
from broker.episodes import BrokerError
from broker.settings.options import BundleTable
from broker.sources.spec import SourceSpec
from broker.sources.versions import snapshot
from broker.sources.versions.version import Version

log = logging.getLogger(__name__)


class VersionRecord:
    def __init__(self, state: Path, *, is_ours: bool) -> None:
        """A state folder that is not ours is left alone, and every source is served in place."""
        self._snapshots = state.absolute() / "snapshots"
        self._path = state / "versions.json"
        self._is_ours = is_ours

    def read(self) -> list[Recorded]:
        """Those whose files are still there."""
        try:
            bundles = json.loads(self._path.read_text()) if self._is_ours else {}
            record = [
                _decode(bundle, entry, is_last=entry is entries[-1])
                for bundle, entries in bundles.items()
                for entry in entries
            ]
        except FileNotFoundError:
            return []
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            log.warning("cannot read %s: %s. The sources are read afresh.", self._path, error)
            return []
        return [each._replace(version=version) for each in record if (version := _intact(each.version))]

    def take_snapshot(self, version: Version) -> Version:
        """Returns it with its snapshot, if it can have one."""
        if not self._is_ours:
            return version
        kept = Version.read(snapshot.take(version.spec, self._snapshots / version.name))
        if kept != version:
            raise BrokerError(f"{version.spec.source} changed while it was copied. Finish the edit, and try again.")
        return kept

    def save(self, record: list[Recorded]) -> None:
        """Also removes every snapshot that it does not name."""
        if self._is_ours:
            self._write(record)
            with contextlib.suppress(OSError):
                for name in set(os.listdir(self._snapshots)) - {each.version.name for each in record}:
                    shutil.rmtree(self._snapshots / name, ignore_errors=True)

    def _write(self, record: Iterable[Recorded]) -> None:
        bundles: dict[str, list[dict[str, Any]]] = {}
        for each in record:
            bundles.setdefault(each.bundle, []).append(_encode(each))
        draft = self._path.with_suffix(".new")
        try:
            draft.touch(mode=0o600)
            draft.write_text(json.dumps(bundles))
            draft.replace(self._path)
        except OSError as error:
            log.warning("cannot write %s: %s. A restart will read the sources afresh.", self._path, error.strerror)
            with contextlib.suppress(OSError):
                self._path.unlink()


def _encode(recorded: Recorded) -> dict[str, Any]:
    entry = asdict(replace(recorded.version, files={}))
    del entry["files"]
    table = recorded.table.model_dump(mode="json", exclude_defaults=True)
    return entry | {"table": table, "pinned": recorded.is_pinned}


def _decode(bundle: str, entry: dict[str, Any], *, is_last: bool) -> Recorded:
    """An older record has no tables, and pins each bundle's last version."""
    spec = SourceSpec(**entry.pop("spec"))
    table = BundleTable.model_validate(entry.pop("table", {"source": spec.source}))
    is_pinned = entry.pop("pinned", is_last)
    return Recorded(bundle, Version(spec, **entry), table, is_pinned)


def _intact(recorded: Version) -> Version | None:
    """The version with its files, if its snapshot or else its source still has them."""
    for spec in (recorded.spec, replace(recorded.spec, snapshot="")):
        with contextlib.suppress(OSError, BrokerError):
            found = Version.read(spec)
            if found == recorded:
                return found
    return None
