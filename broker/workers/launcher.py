"""What a launcher knows of its bundle. It only starts and ends processes, which dial in like any other worker."""

import asyncio
import math
from enum import StrEnum, auto
from typing import Protocol

from broker.settings import BundleTable
from broker.sources.version import Version

POLL_INTERVAL = 0.1
DIAL_TIMEOUT = 120.0
"""Seconds that a launched worker has to dial in."""
EXIT_GRACE = 3.0
"""Seconds that a worker which is `GONE` has to end by itself."""


class Health(StrEnum):
    JOINING = auto()
    READY = auto()
    SILENT = auto()
    DRAINING = auto()
    GONE = auto()
    """Dismissed, refused or given up for lost. Its launcher ends it, if it has not ended."""


class ExitGrace:
    """Times one worker's `EXIT_GRACE`. A worker that comes back has all of it again."""

    def __init__(self) -> None:
        self._gone_since = math.inf

    def has_run_out(self, health: Health, now: float) -> bool:
        """Ask at every poll, whatever the health."""
        self._gone_since = min(self._gone_since, now) if health is Health.GONE else math.inf
        return now - self._gone_since > EXIT_GRACE


class WorkerSet(Protocol):
    """The workers of one version of a bundle, as the broker sees them."""

    @property
    def name(self) -> str: ...

    @property
    def table(self) -> BundleTable:
        """The bundle's settings now. A reload may change them."""

    @property
    def version(self) -> Version: ...

    @property
    def demand(self) -> int:
        """Slots that the bundle would hold if it had the workers."""

    @property
    def has_suspects(self) -> bool:
        """Episodes that may kill workers are in quarantine, and want a worker of their own."""

    @property
    def failed_starts(self) -> int:
        """Workers in a row that ended before they were ready."""

    @property
    def closing(self) -> asyncio.Event:
        """Set when the bundle needs no workers any more. The launcher then ends its own, and returns."""

    @property
    def is_handed_over(self) -> bool:
        """The broker is ending, and workers that can outlive it are to be left playing for the next."""

    def expect(self, worker_id: str, timeout: float = math.inf) -> None:
        """A worker has been launched, and is given up if it has not dialled in after `timeout`."""

    def health(self, worker_id: str) -> Health: ...

    def held(self, worker_id: str) -> int:
        """How many of the worker's slots are in use."""

    def retire(self, worker_id: str) -> None:
        """Gives the worker no more episodes, and dismisses it when it has none."""

    def exited(self, worker_id: str, cause: str) -> None:
        """The worker's process has ended. `cause` follows "it", as in "was killed by signal 9"."""


def restart_pause(failed_starts: int) -> float:
    """Seconds from one failed start to the next try: 0.5, 1, 2 and so on, up to 10."""
    if not failed_starts:
        return 0.0
    return min(10.0, 0.25 * 2.0 ** min(failed_starts, 10))
