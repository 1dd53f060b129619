"""The broker's state as one message, from which `status`, the web page and the metrics are all drawn."""

import math
from collections import Counter
from collections.abc import Container, Sequence

from broker.core.evidence import evidence_of
from broker.core.loop import EffectLoop
from broker.core.results import MAX_JOBS
from broker.core.workers import BundleWorkers
from broker.episodes import Task
from broker.monitor.advice import advise, condition_of
from broker.monitor.trouble import by_bundle
from broker.pool.pool import Pool
from broker.pool.state import Bundle, SlotState
from broker.values import valid
from broker.wire import broker_pb2 as pb
from broker.workers.launcher import Health

_FAILING_TASKS_NAMED = 3


def status_of(
    loop: EffectLoop,
    bundles: Sequence[tuple[BundleWorkers, list[BundleWorkers]]],
    busy_hosts: Container[str],
    now: float,
    *,
    draining: bool,
    journal_error: str,
) -> pb.StatusResponse:
    """Each bundle is given as its current version and all its versions."""
    status = pb.StatusResponse(
        draining=draining,
        total_capacity=_or_zero(loop.pool.total),
        journal_error=journal_error,
        incidents=loop.incidents.newest_first(now),
        strays=loop.strays.total.usage(now),
    )
    for incident in status.incidents:
        if incident.episode in loop.episodes:  # its id would let any reader play it
            incident.episode = ""
    for current, versions in bundles:
        for workers in versions:
            _add_workers(status, workers)
        bundle = _bundle(loop.pool, current, now)
        for served in (workers.served for workers in versions if workers is not current):
            if served.pooled.lanes:
                bundle.earlier_versions[served.version_name] = sum(
                    each.episodes for each in served.pooled.lanes.values()
                )
        status.bundles.append(bundle)
    for facts, (_, versions) in zip(by_bundle(status), bundles, strict=True):
        busiest = max(versions, key=lambda workers: workers.served.pooled.held)
        facts.bundle.advice = advise(facts, evidence_of(loop, busiest, busy_hosts, now))
        facts.bundle.condition = condition_of(facts)
    return status


def _add_workers(status: pb.StatusResponse, workers: BundleWorkers) -> None:
    for member in workers.members.values():
        worker = member.worker
        health = workers.health(worker.id)
        status.workers.add(
            id=worker.id,
            bundle=workers.served.name,
            version=workers.served.version_name,
            host=worker.host,
            pid=member.pid,
            slots=worker.size,
            held=worker.taken,
            health=health,
            silent_for=workers.silent_for(member) if health is Health.SILENT else 0,
        )


def _bundle(pool: Pool, workers: BundleWorkers, now: float) -> pb.BundleStatus:
    served = workers.served
    pooled = served.pooled
    total = served.results.total.usage(now)
    in_use = [each for each in pooled.family.versions if each is pooled or each.lanes or each.held]
    playing = [name for each in in_use for name in each.lanes]
    names = list(dict.fromkeys([*playing, *reversed(served.results.jobs)]))[:MAX_JOBS]
    jobs = {name: served.results.of_job(name).usage(now) for name in sorted(names)}
    for usage in (total, *jobs.values()):
        usage.slots.update(dict.fromkeys(map(str, SlotState), 0))
    for version in in_use:
        _count_slots(version, total, jobs, now)
        _count_queue(version, total, jobs, now)
    stubborn = [failing for version in in_use for failing in version.retries.stubborn()]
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
        failing_task_count=len(stubborn),
        failing_tasks=[
            pb.FailingTask(name=_name_of(each.task), first_ago=now - each.since, latest_reason=each.failure.reason)
            for each in stubborn[:_FAILING_TASKS_NAMED]
        ],
        source_full=pooled.family.ceiling.slots < pooled.capacity,
        retiring=served.retiring,
        idle_timeout=served.table.idle_timeout,
        replay=served.table.replay,
    )


def _failing(bundle: Bundle) -> str:
    """A few broken tasks say nothing of the bundle. One after another must have failed, on every worker."""
    workers = bundle.at_large()
    is_failing = bool(workers) and all(worker.breaker.is_failing for worker in workers)
    failure = bundle.retries.latest_failure if is_failing else None
    return f"deploys keep failing. The last cause: {failure.reason}" if failure else ""


def _name_of(task: Task) -> str:
    place = f"{task.split}[{task.index}]" if task.split else ""
    return valid(task.task_id or place)


def _count_slots(bundle: Bundle, total: pb.Usage, jobs: dict[str, pb.Usage], now: float) -> None:
    # Counted in Python first: a message's fields are too slow for a walk over thousands.
    states: Counter[tuple[str, SlotState]] = Counter()
    lent: Counter[str] = Counter()
    idle: dict[str, list[float]] = {}
    for slot in bundle.slots():
        job = slot.lane.job.name if slot.lane else ""
        if slot.is_lent:
            lent[job] += 1
        else:
            states[job, slot.state] += 1
        if slot.episode and slot.episode in bundle.idle:
            idle.setdefault(job, []).append(bundle.idle.since[slot.episode])
    for (job, state), count in states.items():
        for usage in (total, jobs.get(job, pb.Usage())):
            usage.slots[state] += count
    for job, count in lent.items():
        for usage in (total, jobs.get(job, pb.Usage())):
            usage.lent += count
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


def _or_zero(limit: float) -> int:
    return 0 if math.isinf(limit) else int(limit)
