"""The broker's state as one message, from which `status`, the web page and the metrics are all drawn."""

import math
import time
from collections import Counter
from collections.abc import Iterable

from broker.monitor.advice import advise
from broker.pool.pool import Pool
from broker.pool.state import Bundle, State
from broker.service.ledger import MAX_JOBS, Tally
from broker.service.roster import Roster
from broker.wire import broker_pb2 as pb


def snapshot(pool: Pool, rosters: Iterable[Roster], *, draining: bool, journal_error: str) -> pb.StatusResponse:
    status = pb.StatusResponse(draining=draining, total_capacity=_or_zero(pool.total), journal_error=journal_error)
    for roster in rosters:
        status.bundles.append(_bundle(pool, roster))
        for member in roster.members.values():
            worker = member.worker
            status.workers.add(
                id=worker.id,
                bundle=roster.name,
                host=worker.host,
                pid=member.pid,
                slots=worker.size,
                held=len(worker.held),
                health=roster.health(worker.id),
            )
    for bundle in status.bundles:
        bundle.advice = advise(bundle, status)
    return status


def _bundle(pool: Pool, roster: Roster) -> pb.BundleStatus:
    served, slots = roster.served, roster.served.slots
    total = served.ledger.total.usage()
    names = list(dict.fromkeys([*slots.lanes, *reversed(served.ledger.jobs)]))[:MAX_JOBS]
    jobs = {name: (served.ledger.jobs.get(name) or Tally()).usage() for name in sorted(names)}
    _count(slots, total, jobs)
    return pb.BundleStatus(
        name=served.name,
        capacity=slots.capacity,
        usage=total,
        jobs=[
            pb.JobStatus(name=name, weight=pool.share(name).weight, cap=_or_zero(pool.share(name).cap), usage=usage)
            for name, usage in jobs.items()
        ],
        failing=served.start_failure or (slots.breaker.failure.reason if slots.breaker.failure else ""),
        source_full=slots.ceiling.slots < slots.capacity,
        retiring=served.retiring,
        idle_timeout=served.table.idle_timeout,
    )


def _count(bundle: Bundle, total: pb.Usage, jobs: dict[str, pb.Usage]) -> None:
    now, nobody = time.monotonic(), pb.Usage()
    for usage in (total, *jobs.values()):
        usage.slots.update(dict.fromkeys(map(str, State), 0))
    for worker in bundle.workers.values():
        for slot in worker.held.values():
            idle_since = bundle.idle.since.get(slot.episode) if slot.episode else None
            for usage in (total, jobs.get(slot.lane.job.name, nobody) if slot.lane else nobody):
                usage.slots[slot.state] += 1
                if idle_since is not None:
                    usage.idle += 1
                    usage.oldest_idle = max(usage.oldest_idle, now - idle_since)
    total.queued, total.held = len(bundle.waiting), len(bundle.unanswered)
    # Counted in Python first: a message's fields are too slow for a walk over a long queue.
    queued = Counter(episode.lane.job.name for episode in bundle.waiting.since)
    held = Counter(episode.lane.job.name for episode in bundle.unanswered.since)
    oldest = {episode.lane.job.name: since for episode, since in reversed(bundle.waiting.since.items())}
    total.oldest_wait = now - min(oldest.values(), default=now)
    for name, usage in jobs.items():
        usage.queued, usage.held, usage.oldest_wait = queued[name], held[name], now - oldest.get(name, now)


def _or_zero(limit: float) -> int:
    return 0 if math.isinf(limit) else int(limit)
