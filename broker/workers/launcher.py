"""What a launcher knows of its bundle. It only starts and ends processes, which dial in like any other worker."""

import asyncio
import math
from enum import StrEnum, auto
from typing import Protocol

from broker.settings import BundleTable

POLL_INTERVAL = 0.1


class Health(StrEnum):
    JOINING = auto()
    READY = auto()
    SILENT = auto()
    DRAINING = auto()
    GONE = auto()
    """Dismissed, refused or given up for lost. Its launcher ends it, if it has not ended."""


class WorkerSet(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def table(self) -> BundleTable:
        """The bundle's settings now. A reload may change them."""

    @property
    def demand(self) -> int:
        """Slots that the bundle would hold if it had the workers."""

    @property
    def failed_starts(self) -> int:
        """Workers in a row that ended before they were ready."""

    @property
    def closing(self) -> asyncio.Event:
        """Set when the bundle needs no workers any more. The launcher then ends its own, and returns."""

    def expect(self, worker_id: str, timeout: float = math.inf) -> None:
        """A worker has been launched, and is given up if it has not dialled in after `timeout`."""

    def health(self, worker_id: str) -> Health: ...

    def held(self, worker_id: str) -> int: ...

    def retire(self, worker_id: str) -> None:
        """Gives the worker no more episodes, and dismisses it when it has none."""

    def exited(self, worker_id: str, cause: str) -> None:
        """The worker's process has ended. `cause` follows "it", as in "was killed by signal 9"."""


def restart_pause(failed_starts: int) -> float:
    return min(10.0, 0.25 * 2.0 ** min(failed_starts, 10)) if failed_starts else 0.0
