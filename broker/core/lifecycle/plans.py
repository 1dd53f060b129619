"""What a broker is asked to serve, and what the state folder remembers of what it served."""

import logging
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from broker.settings.options import BundleTable
from broker.settings.reading import Settings
from broker.sources.versions.version import Version

log = logging.getLogger(__name__)


class Plan(NamedTuple):
    """A config, and the version that new episodes of each of its bundles get."""

    settings: Settings
    versions: Mapping[str, Version]


class Recorded(NamedTuple):
    """A version as the next broker finds it."""

    bundle: str
    version: Version
    table: BundleTable
    """For its episodes to end under, should the next config lack the bundle."""
    is_pinned: bool
    """The next broker gives it the new episodes too, whatever has been edited since."""


def starting_version(bundle: str, found: Version, record: Iterable[Recorded]) -> Version:
    """`found` is the source as it now is."""
    pinned = (each.version for each in record if each.bundle == bundle and each.is_pinned)
    version = next((each for each in pinned if each.spec == found.spec and not each.is_part_of(found)), found)
    if version != found:
        message = "%s has been edited. Still serving version %s: `episode-broker reload` takes up the edit."
        log.warning(message, found.spec.source, version.name, extra={"bundle": bundle})
    return version
