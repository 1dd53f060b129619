"""What the life cycle asks for. An effect that takes time names the event that tells of its end."""

from dataclasses import dataclass

from broker.core.lifecycle.plans import Plan, Recorded
from broker.core.workers import BundleWorkers
from broker.sources.versions.version import Version


@dataclass
class Read:
    """Read the config and its bundles' files for a reload: `read`, or `unreadable`."""

    reload: int


@dataclass
class Copy:
    """Take a snapshot: `copied`, or `copy_failed`."""

    version: Version


@dataclass
class Save:
    """Write the record, and remove the snapshots that it does not name: `saved`."""

    record: list[Recorded]


@dataclass
class StartLauncher:
    """Keep the version's workers running: `launcher_ended`."""

    workers: BundleWorkers
    renews: bool
    """Workers that the last broker left are replaced, since they may run older code."""


@dataclass
class StopLauncher:
    """Start no more workers, and end once those that the core has dismissed have."""

    workers: BundleWorkers


@dataclass
class Announce:
    """Say that the broker has begun to take new episodes, or has ceased to."""

    is_serving: bool


@dataclass
class Accept:
    """Answer reloads, whose plan is in force."""

    reloads: list[int]
    old: Plan
    new: Plan


@dataclass
class Refuse:
    """Answer reloads, which have changed nothing."""

    reloads: list[int]
    cause: str


@dataclass
class Exit:
    """Send the last replies, and end the process."""

    failure: str


Effect = Read | Copy | Save | StartLauncher | StopLauncher | Announce | Accept | Refuse | Exit
