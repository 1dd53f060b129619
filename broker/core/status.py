"""The broker's state as one message, from which `status`, the web page and the metrics are all drawn."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from broker.core.bundles import Served
from broker.core.loop import EffectLoop, OpenEpisode
from broker.core.results import MAX_JOBS, Tally
from broker.core.workers import BundleWorkers
from broker.monitor.advice import Evidence, Limit, advise, forsaken_after
from broker.play.phases import Phase, by_phase, no_time
from broker.play.play import Play
from broker.pool.pool import Pool
from broker.pool.state import Bundle, SlotState
from broker.wire import broker_pb2 as pb


def status_of(
    loop: EffectLoop,
    bundles: Iterable[tuple[BundleWorkers, list[BundleWorkers]]],
    now: float,
    *,
    draining: bool,
    journal_error: str,
) -> pb.StatusResponse:
    """Each bundle is given as its current version and all its versions."""
    status = pb.StatusResponse(draining=draining, total_capacity=_or_zero(loop.pool.total), journal_error=journal_error)
    for current, versions in bundles:
        for workers in versions:
            _add_workers(status, workers)
        bundle = _bundle(loop.pool, current, now)
        for served in (workers.served for workers in versions if workers is not current):
            if served.pooled.lanes:
                bundle.earlier_versions[served.version_name] = sum(
                    each.episodes for each in served.pooled.lanes.values()
                )
        busiest = max((workers.served for workers in versions), key=lambda served: served.pooled.held)
        bundle.advice = advise(bundle, status, _evidence(busiest, loop.episodes, now))
        status.bundles.append(bundle)
    return status


def _add_workers(status: pb.StatusResponse, workers: BundleWorkers) -> None:
    for member in workers.members.values():
        worker = member.worker
        status.workers.add(
            id=worker.id,
            bundle=workers.served.name,
            version=workers.served.version_name,
            host=worker.host,
            pid=member.pid,
            slots=worker.size,
            held=len(worker.held),
            health=workers.health(worker.id),
        )


def note_limit(pool: Pool, served: Served, elapsed: float, now: float) -> None:
    """Call on every tick, so that the cause of a queue is still known when the queue has gone."""
    limit = _limit(pool, served.pooled, now) if served.pooled.waiting else None
    if limit:
        served.results.note_limit(limit, elapsed)


def _limit(pool: Pool, bundle: Bundle, now: float) -> Limit | None:
    if not any(worker.usable for worker in bundle.workers.values()):
        return Limit.NO_WORKER
    if not bundle.queue.contenders():
        return Limit.JOB_CAP if any(lane.in_line for lane in bundle.lanes.values()) else None
    if bundle.family.ceiling.slots < bundle.capacity:
        return Limit.SOURCE
    if bundle.family.held >= bundle.limits.capacity:
        return Limit.CAPACITY
    if pool.held >= pool.total:
        return Limit.TOTAL_CAPACITY
    if bundle.held >= bundle.capacity:
        return Limit.WORKER_SLOTS
    return None if bundle.is_backing_off(now) else Limit.MAX_DEPLOYS


def _bundle(pool: Pool, workers: BundleWorkers, now: float) -> pb.BundleStatus:
    served = workers.served
    pooled = served.pooled
    total = served.results.total.usage()
    in_use = [each for each in pooled.family.versions if each is pooled or each.lanes or each.held]
    playing = [name for each in in_use for name in each.lanes]
    names = list(dict.fromkeys([*playing, *reversed(served.results.jobs)]))[:MAX_JOBS]
    jobs = {name: (served.results.jobs.get(name) or Tally()).usage() for name in sorted(names)}
    for usage in (total, *jobs.values()):
        usage.slots.update(dict.fromkeys(map(str, SlotState), 0))
    for version in in_use:
        _count_slots(version, total, jobs, now)
        _count_queue(version, total, jobs, now)
    return pb.BundleStatus(
        name=served.name,
        version=served.version_name,
        capacity=int(min(pooled.limits.capacity, sum(each.capacity for each in in_use))),
        usage=total,
        jobs=[
            pb.JobStatus(name=name, weight=pool.share(name).weight, cap=_or_zero(pool.share(name).cap), usage=usage)
            for name, usage in jobs.items()
        ],
        failing=workers.start_failure or _failing(pooled),
        source_full=pooled.family.ceiling.slots < pooled.capacity,
        retiring=served.retiring,
        idle_timeout=served.table.idle_timeout,
        replay=served.table.replay,
    )


def _failing(bundle: Bundle) -> str:
    failure = bundle.retries.stubborn_failure
    return f"deploys keep failing. The last cause: {failure.reason}" if failure else ""


def _count_slots(bundle: Bundle, total: pb.Usage, jobs: dict[str, pb.Usage], now: float) -> None:
    # Counted in Python first: a message's fields are too slow for a walk over thousands.
    states: Counter[tuple[str, SlotState]] = Counter()
    idle: dict[str, list[float]] = {}
    for slot in bundle.slots():
        job = slot.lane.job.name if slot.lane else ""
        states[job, slot.state] += 1
        if slot.episode and slot.episode in bundle.idle:
            idle.setdefault(job, []).append(bundle.idle.since[slot.episode])
    for (job, state), count in states.items():
        for usage in (total, jobs.get(job, pb.Usage())):
            usage.slots[state] += count
    for job, times in idle.items():
        for usage in (total, jobs.get(job, pb.Usage())):
            usage.idle += len(times)
            usage.oldest_idle = max(usage.oldest_idle, now - min(times))


def _count_queue(bundle: Bundle, total: pb.Usage, jobs: dict[str, pb.Usage], now: float) -> None:
    total.queued += len(bundle.waiting)
    total.held += len(bundle.unanswered)
    queued = Counter([episode.lane for episode in bundle.waiting.since])
    unanswered = Counter([episode.lane for episode in bundle.unanswered.since])
    for episode, since in bundle.waiting.since.items():  # oldest first, and only until each job has been met
        if episode.lane in queued:
            usage = jobs.get(episode.job, pb.Usage())
            usage.queued += queued.pop(episode.lane)
            usage.held += unanswered[episode.lane]
            usage.oldest_wait = max(usage.oldest_wait, now - since)
            total.oldest_wait = max(total.oldest_wait, now - since)
        if not queued:
            break


def _evidence(served: Served, episodes: Mapping[str, OpenEpisode], now: float) -> Evidence:
    bundle = served.pooled
    ended = served.results.total.lately(now)
    patience = forsaken_after(ended)
    forsaken = 0
    spent: list[list[float]] = []
    for slot in bundle.slots():
        if slot.episode:
            is_silent = now - bundle.idle.since.get(slot.episode, now) >= patience
            forsaken += is_silent
            if not (is_silent and ended):
                spent.append(_spent(episodes[slot.episode.id].play, now))
    means = [sum(seconds) / len(spent) for seconds in zip(*spent, strict=True)] or no_time()
    longest_wait = now - next(iter(bundle.waiting.since.values()), now)
    means[Phase.QUEUE] = max(means[Phase.QUEUE], longest_wait)
    return Evidence(ended, by_phase(means), served.results.limit, forsaken)


def _spent(play: Play, now: float) -> list[float]:
    spent = play.stopwatch.read(now)
    if not play.has_been_used:
        spent[Phase.DEPLOY] = 0  # the model is on its first turn, so nobody has waited for the deploy
    return spent


def _or_zero(limit: float) -> int:
    return 0 if math.isinf(limit) else int(limit)
