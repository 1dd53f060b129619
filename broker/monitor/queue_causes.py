"""What has held a bundle's queue back of late. It outlasts the queue, so that a finished step can be explained."""

import math
from collections.abc import Container

from broker.core.bundles import Served
from broker.core.incidents import LATELY
from broker.core.workers import BundleWorkers
from broker.monitor.advice import NOTICEABLE, Limit, QueueCause, Supply, most_on_ray
from broker.pool.pool import Pool
from broker.pool.sizing import Bound
from broker.pool.state import Bundle

_FADING = 10.0
"""Seconds with a queue over which its causes are weighed."""
_NEGLIGIBLE = 0.001


class QueueCauses:
    """Of all the versions of one bundle."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._seconds: dict[QueueCause, float] = {}
        self._noted_at = -math.inf

    def note(self, workers: BundleWorkers, busy_hosts: Container[str], elapsed: float, now: float) -> None:
        cause = _cause_of(self._pool, workers, busy_hosts, now)
        if cause is None:
            return
        earlier = self._seconds if now - self._noted_at < LATELY else {}
        fading = 1 + elapsed / _FADING
        self._seconds = {each: seconds / fading for each, seconds in earlier.items() if seconds > _NEGLIGIBLE}
        self._seconds[cause] = self._seconds.get(cause, 0) + elapsed
        self._noted_at = now

    def longest(self, served: Served, now: float) -> QueueCause | None:
        """A limit that has been raised since says nothing of the next step."""
        if now - self._noted_at >= LATELY:
            return None
        noticeable = (cause for cause, seconds in self._seconds.items() if seconds >= NOTICEABLE)
        standing = (cause for cause in noticeable if _size(cause, self._pool, served) <= cause.size)
        return max(standing, key=self._seconds.__getitem__, default=None)


def _cause_of(pool: Pool, workers: BundleWorkers, busy_hosts: Container[str], now: float) -> QueueCause | None:
    bundle = workers.served.pooled
    limit = limit_of(pool, bundle, now)
    if limit is None:
        return None
    if limit is Limit.HOST:
        return None if bundle.bound is Bound.DEMAND else QueueCause(limit, bound=bundle.bound)
    cause = QueueCause(
        limit,
        job=_most_held_back(bundle) if limit is Limit.JOB_CAP else "",
        supply=_supply(workers),
        offered=_offered(bundle),
        was_short_of_cpu=is_short_of_cpu(bundle, busy_hosts),
    )
    return cause._replace(size=_size(cause, pool, workers.served))


def limit_of(pool: Pool, bundle: Bundle, now: float) -> Limit | None:
    if not bundle.waiting or pool.awaits_count:
        return None
    if not any(worker.usable for worker in bundle.workers.values()):
        return Limit.NO_WORKER
    if not bundle.queue.contenders():
        return Limit.JOB_CAP if any(account.in_line for account in bundle.accounts.values()) else None
    if bundle.family.ceiling.slots < bundle.capacity:
        return Limit.SOURCE
    if bundle.family.held >= bundle.limits.capacity:
        return Limit.CAPACITY
    if pool.held >= pool.total:
        return Limit.TOTAL_CAPACITY
    if bundle.held >= bundle.capacity:
        return Limit.HOST if bundle.bound else Limit.WORKER_SLOTS
    return None if bundle.is_backing_off(now) else Limit.MAX_DEPLOYS


def _most_held_back(bundle: Bundle) -> str:
    return max(bundle.accounts, key=lambda job: len(bundle.accounts[job].in_line))


def _size(cause: QueueCause, pool: Pool, served: Served) -> float:
    """What its limit is now. 0 where it is nothing that the broker can see raised."""
    bundle = served.pooled
    match cause.limit:
        case Limit.CAPACITY:
            return bundle.limits.capacity
        case Limit.WORKER_SLOTS if cause.supply is Supply.MAX_WORKERS:
            return max(_offered(bundle), most_on_ray(served.table) * served.table.ray_slots)
        case Limit.WORKER_SLOTS:
            return _offered(bundle)
        case Limit.TOTAL_CAPACITY:
            return pool.total
        case Limit.JOB_CAP:
            return pool.share(cause.job).cap
        case Limit.MAX_DEPLOYS:
            return bundle.limits.max_deploys or 0
        case Limit.HOST | Limit.SOURCE | Limit.NO_WORKER:
            return 0


def _offered(bundle: Bundle) -> int:
    return sum(worker.size for worker in bundle.workers.values() if worker.usable)


def _supply(workers: BundleWorkers) -> Supply:
    """Of the broker's own workers, only those on Ray say how many slots they have."""
    usable = [worker for worker in workers.served.pooled.workers.values() if worker.usable]
    if not all(worker.slots for worker in usable):
        return Supply.CAPACITY
    on_ray = sum(workers.is_ours(worker.id) for worker in usable)
    if not on_ray:
        return Supply.HAND_STARTED
    return Supply.MAX_WORKERS if on_ray >= most_on_ray(workers.served.table) else Supply.RAY_CLUSTER


def is_short_of_cpu(bundle: Bundle, busy_hosts: Container[str]) -> bool:
    hosts = {worker.host for worker in bundle.workers.values() if worker.usable}
    return bool(hosts) and all(host in busy_hosts for host in hosts)
