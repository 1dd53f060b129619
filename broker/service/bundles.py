"""The bundles that the broker serves: each one's settings, catalog and results."""

import asyncio
import hashlib
import math

from broker.episodes import TaskIndex, choose_bundle
from broker.pool.pool import Pool
from broker.pool.state import Limits
from broker.service.ledger import Ledger
from broker.settings import DEFAULT_SLOTS, BundleTable


class Served:
    def __init__(self, name: str, table: BundleTable, digest: str, pool: Pool) -> None:
        self.name = name
        self.table = table
        self.digest = digest
        self.fingerprint = hashlib.sha256(repr((table.source, table.reward, digest)).encode()).hexdigest()[:16]
        self.slots = pool.add_bundle(name, _limits(table))
        self.ledger = Ledger()
        self.index: TaskIndex | None = None
        """None until the first worker is ready."""
        self.catalog_digest = ""
        self.failed_starts = 0
        self.start_failure = ""
        self.retiring = False
        self.closing = asyncio.Event()

    def configure(self, table: BundleTable) -> None:
        self.table, self.slots.limits, self.retiring = table, _limits(table), False

    @property
    def wants_whole(self) -> bool:
        return self.index is None or self.index.catalog.whole_rows


class Bundles(dict[str, Served]):
    def named(self, name: str) -> Served:
        return self[choose_bundle(name, self)]


def _limits(table: BundleTable) -> Limits:
    return Limits(
        capacity=table.capacity or math.inf,
        slots=table.capacity or DEFAULT_SLOTS,
        max_queue=table.max_queue,
        queue_timeout=table.queue_timeout,
        deploy_timeout=table.deploy_timeout,
        call_timeout=table.call_timeout,
        idle_timeout=table.idle_timeout,
        warm_timeout=table.warm_timeout,
        max_deploys=table.max_deploys,
    )
