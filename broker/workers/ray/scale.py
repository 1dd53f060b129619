"""How many workers a bundle should have: enough for its demand at once, and fewer only after a calm."""

import math

from broker.settings import BundleTable

CALM = 10.0
"""Seconds. Long enough to span the gaps in a batch, and short enough to hand CPUs back between jobs."""


class Scale:
    def __init__(self) -> None:
        self._needed_at: dict[int, float] = {}
        """When each number of workers was last needed."""

    def wanted(self, table: BundleTable, demand: int, now: float) -> int:
        self._needed_at[math.ceil(demand / table.ray_slots)] = now
        self._needed_at = {count: at for count, at in self._needed_at.items() if now - at < CALM}
        most = table.max_workers or max(table.workers, 1)
        peak = max(self._needed_at)
        return max(table.workers, min(peak, most))
