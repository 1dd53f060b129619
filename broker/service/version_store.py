"""The state folder's snapshots, and its record of the versions in use. Every method waits for the disk.

The record is written before a version takes an episode, and removed after a drain. So a broker that finds one follows a
broker that did not drain, and carries on with its versions, whatever has been edited since.
"""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from broker.episodes import BrokerError
from broker.sources import snapshot
from broker.sources.spec import SourceSpec
from broker.sources.version import Version

InUse = Mapping[str, list[Version]]
"""By bundle, with its current version last."""

log = logging.getLogger(__name__)


class VersionStore:
    def __init__(self, state: Path, *, is_ours: bool) -> None:
        """A state folder that is not ours is left alone, and every source is served in place."""
        self._snapshots = state.absolute() / "snapshots"
        self._record = state / "versions.json"
        self._is_ours = is_ours

    def keep(self, version: Version) -> Version:
        """Returns it with its snapshot, if it can have one."""
        if not self._is_ours:
            return version
        kept = Version.read(snapshot.take(version.spec, self._snapshots / version.name))
        if kept != version:
            raise BrokerError(f"{version.spec.source} changed while it was copied. Finish the edit, and try again.")
        return kept

    def resume(self, bundle: str, spec: SourceSpec) -> list[Version]:
        """The versions that a bundle starts with, the current one last."""
        recorded = self._recorded(bundle)
        intact = [version for each in recorded if (version := _intact(each))]
        found = Version.read(spec)
        last = next((each for each in reversed(recorded) if each.spec == spec), found)
        wanted = last if last in intact else found
        if wanted != found:
            message = "%s has been edited. Still serving version %s: `episode-broker reload` takes up the edit."
            log.warning(message, spec.source, wanted.name, extra={"bundle": bundle})
        current = intact[intact.index(wanted)] if wanted in intact else self.keep(found)
        return [*(each for each in intact if each != current), current]

    def record(self, in_use: InUse) -> None:
        if not self._is_ours:
            return
        entries = {
            bundle: [{"spec": asdict(each.spec), "digest": each.digest} for each in versions]
            for bundle, versions in in_use.items()
        }
        draft = self._record.with_suffix(".new")
        try:
            draft.touch(mode=0o600)
            draft.write_text(json.dumps(entries))
            draft.replace(self._record)
        except OSError as error:
            log.warning("cannot write %s: %s. A restart will read the sources afresh.", self._record, error.strerror)
            self._remove_record()

    def remove_all_but(self, in_use: InUse) -> None:
        names = {each.name for versions in in_use.values() for each in versions}
        with contextlib.suppress(OSError):
            for name in set(os.listdir(self._snapshots)) - names if self._is_ours else ():
                shutil.rmtree(self._snapshots / name, ignore_errors=True)

    def clear(self) -> None:
        if self._is_ours:
            self._remove_record()
            shutil.rmtree(self._snapshots, ignore_errors=True)

    def _remove_record(self) -> None:
        with contextlib.suppress(OSError):
            self._record.unlink()

    def _recorded(self, bundle: str) -> list[Version]:
        try:
            entries = json.loads(self._record.read_text()).get(bundle, []) if self._is_ours else []
            return [Version(SourceSpec(**each["spec"]), each["digest"]) for each in entries]
        except FileNotFoundError:
            return []
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            log.warning("cannot read %s: %s. The sources are read afresh.", self._record, error)
            return []


def _intact(recorded: Version) -> Version | None:
    """The version with its files, if its snapshot or else its source still has them."""
    for spec in (recorded.spec, replace(recorded.spec, snapshot="")):
        with contextlib.suppress(OSError, BrokerError):
            found = Version.read(spec)
            if found == recorded:
                return found
    return None
