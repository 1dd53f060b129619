"""The broker's state as one message, from which `status`, the web page and the metrics are all drawn."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from broker.monitor.advice import Evidence, Limit, advise, forsaken_after
from broker.pool.pool import Pool
from broker.pool.state import Bundle, Slot, State
from broker.service.bundles import Served
from broker.service.conductor import Conductor
from broker.service.ledger import MAX_JOBS, Phase, Tally, by_phase, no_time
from broker.service.plays import Play
from broker.service.roster import Roster
from broker.wire import broker_pb2 as pb


def status_of(conductor: Conductor, rosters: Iterable[Roster], *, draining: bool) -> pb.StatusResponse:
    pool, now = conductor.pool, time.monotonic()
    status = pb.StatusResponse(
        draining=draining, total_capacity=_or_zero(pool.total), journal_error=conductor.journal.error
    )
    for roster in rosters:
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
        bundle = _bundle(pool, roster.served, now)
        bundle.advice = advise(bundle, status, _evidence(roster.served, conductor.plays, now))
        status.bundles.append(bundle)
    return status


def note_limit(pool: Pool, served: Served, elapsed: float) -> None:
    """Call on every tick, so that the cause of a queue is still known when the queue has gone."""
    if served.slots.waiting and (limit := _limit(pool, served.slots)):
        served.ledger.note_limit(limit, elapsed)


def _limit(pool: Pool, bundle: Bundle) -> Limit | None:
    if not any(worker.usable for worker in bundle.workers.values()):
        return Limit.NO_WORKER
    if not bundle.queue.contenders():
        return Limit.JOB_CAP if any(lane.in_line for lane in bundle.lanes.values()) else None
    if bundle.ceiling.slots < bundle.capacity:
        return Limit.SOURCE
    if bundle.held >= bundle.limits.capacity:
        return Limit.CAPACITY
    if pool.held >= pool.total:
        return Limit.TOTAL_CAPACITY
    if bundle.held >= bundle.capacity:
        return Limit.WORKER_SLOTS
    return None if bundle.breaker.failure else Limit.MAX_DEPLOYS


def _bundle(pool: Pool, served: Served, now: float) -> pb.BundleStatus:
    slots, total = served.slots, served.ledger.total.usage()
    names = list(dict.fromkeys([*slots.lanes, *reversed(served.ledger.jobs)]))[:MAX_JOBS]
    jobs = {name: (served.ledger.jobs.get(name) or Tally()).usage() for name in sorted(names)}
    _count_slots(slots, total, jobs, now)
    _count_queue(slots, total, jobs, now)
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


def _held(bundle: Bundle) -> Iterator[Slot]:
    for worker in bundle.workers.values():
        yield from worker.held.values()


def _count_slots(bundle: Bundle, total: pb.Usage, jobs: dict[str, pb.Usage], now: float) -> None:
    # Counted in Python first: a message's fields are too slow for a walk over thousands.
    states: Counter[tuple[str, State]] = Counter()
    idle: dict[str, list[float]] = {}
    for slot in _held(bundle):
        job = slot.lane.job.name if slot.lane else ""
        states[job, slot.state] += 1
        if slot.episode and (since := bundle.idle.since.get(slot.episode)) is not None:
            idle.setdefault(job, []).append(since)
    for usage in (total, *jobs.values()):
        usage.slots.update(dict.fromkeys(map(str, State), 0))
    for (job, state), count in states.items():
        for usage in (total, jobs.get(job, pb.Usage())):
            usage.slots[state] += count
    for job, times in idle.items():
        for usage in (total, jobs.get(job, pb.Usage())):
            usage.idle += len(times)
            usage.oldest_idle = max(usage.oldest_idle, now - min(times))


def _count_queue(bundle: Bundle, total: pb.Usage, jobs: dict[str, pb.Usage], now: float) -> None:
    total.queued, total.held = len(bundle.waiting), len(bundle.unanswered)
    queued = Counter([episode.lane for episode in bundle.waiting.since])
    held = Counter([episode.lane for episode in bundle.unanswered.since])
    for episode, since in bundle.waiting.since.items():  # oldest first, and only until each job has been met
        if count := queued.pop(episode.lane, 0):
            usage = jobs.get(episode.lane.job.name, pb.Usage())
            usage.queued, usage.held, usage.oldest_wait = count, held[episode.lane], now - since
            total.oldest_wait = max(total.oldest_wait, now - since)
        if not queued:
            break


def _evidence(served: Served, plays: Mapping[str, Play], now: float) -> Evidence:
    bundle, ended = served.slots, served.ledger.total.lately(now)
    patience, forsaken = forsaken_after(ended), 0
    spent: list[list[float]] = []
    for slot in _held(bundle):
        if slot.episode and (play := plays.get(slot.episode.id)):
            silent = now - bundle.idle.since.get(slot.episode, now) >= patience
            forsaken += silent
            if not (silent and ended):
                spent.append(_spent(play, now))
    means = [sum(seconds) / len(spent) for seconds in zip(*spent, strict=True)] or no_time()
    means[Phase.QUEUE] = max(means[Phase.QUEUE], now - next(iter(bundle.waiting.since.values()), now))
    return Evidence(ended, by_phase(means), served.ledger.limit, forsaken)


def _spent(play: Play, now: float) -> list[float]:
    spent = play.spent.copy()
    spent[play.phase] += now - play.since
    if not (play.inbox or play.calls.records or play.scoring):
        spent[Phase.DEPLOY] = 0  # the model is on its first turn, so nobody has waited for the deploy
    return spent


def _or_zero(limit: float) -> int:
    return 0 if math.isinf(limit) else int(limit)
