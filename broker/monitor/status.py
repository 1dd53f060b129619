"""The broker's state as one message, from which `status`, the web page and the metrics are all drawn."""

import math
from collections import Counter

from broker.core.core import Core
from broker.core.results import MAX_JOBS
from broker.core.workers import BundleWorkers
from broker.episodes import MIB, Health
from broker.monitor.advice import advise, condition_of
from broker.monitor.evidence import evidence_of
from broker.monitor.queue_causes import QueueCauses
from broker.monitor.trouble import by_bundle
from broker.parsing.values import valid
from broker.pool.state import Bundle, SlotState
from broker.wire import broker_pb2 as pb

_FAILING_TASKS_NAMED = 3


class Monitor:
    """Reads the core, and changes nothing in it."""

    def __init__(self, core: Core) -> None:
        self.busy_hosts: frozenset[str] = frozenset()
        """Those that are known to be short of CPU."""
        self._core = core
        self._causes: dict[str, QueueCauses] = {}
        """By bundle."""

    def tick(self, elapsed: float, now: float) -> None:
        """Call after each of the core's, so that the cause of a queue is still known when the queue has gone."""
        self._causes = {name: self._causes_of(name) for name in self._core.bundles}
        for workers in self._core.versions:
            self._causes[workers.served.name].note(workers, self.busy_hosts, elapsed, now)

    def status(self, now: float) -> pb.StatusResponse:
        core = self._core
        status = pb.StatusResponse(
            draining=core.draining,
            total_capacity=_or_zero(core.pool.total),
            journal_error=core.journal_error,
            incidents=core.loop.incidents.newest_first(now),
            strays=core.loop.strays.total.usage(now),
            bundles=[_bundle(core, current, now) for current in core.workers.values()],
        )
        for incident in status.incidents:
            if incident.episode in core.loop.episodes:  # its id would let any reader play it
                incident.episode = ""
        for workers in core.versions:
            _add_workers(status, workers)
        for name, facts in zip(core.workers, by_bundle(status), strict=True):
            busiest = max((each.served for each in core.versions_of(name)), key=lambda served: served.pooled.held)
            evidence = evidence_of(core.loop, busiest, self._causes_of(name), self.busy_hosts, now)
            facts.bundle.advice = advise(facts, evidence)
            facts.bundle.condition = condition_of(facts)
        return status

    def _causes_of(self, bundle: str) -> QueueCauses:
        return self._causes.get(bundle) or QueueCauses(self._core.pool)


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
            sandboxes=member.sandboxes,
            health=health,
            silent_for=workers.silent_for(member) if health is Health.SILENT else 0,
        )


def _bundle(core: Core, workers: BundleWorkers, now: float) -> pb.BundleStatus:
    pool = core.pool
    served = workers.served
    pooled = served.pooled
    total = served.results.total.usage(now)
    in_use = [each for each in pooled.family.versions if each is pooled or each.accounts or each.held]
    playing = [name for each in in_use for name in each.accounts]
    names = list(dict.fromkeys([*playing, *reversed(served.results.jobs)]))[:MAX_JOBS]
    jobs = {name: served.results.of_job(name).usage(now) for name in sorted(names)}
    for usage in (total, *jobs.values()):
        usage.slots.update(dict.fromkeys(map(str, SlotState), 0))
    for version in in_use:
        _count_slots(version, total, jobs, now)
        _count_queue(version, total, jobs, now)
    stubborn = [failing for version in in_use for failing in version.retries.stubborn()]
    earlier = [each.served for each in core.versions_of(served.name) if each is not workers]
    return pb.BundleStatus(
        name=served.name,
        version=served.version_name,
        earlier_versions={each.version_name: _open_episodes(each.pooled) for each in earlier if each.pooled.accounts},
        capacity=int(min(pooled.limits.capacity, sum(each.capacity for each in in_use))),
        usage=total,
        jobs=[
            pb.JobStatus(name=name, weight=pool.share(name).weight, cap=_or_zero(pool.share(name).cap), usage=usage)
            for name, usage in jobs.items()
        ],
        failing=workers.start_failure or _failing(pooled),
        failing_task_count=len(stubborn),
        failing_tasks=[
            pb.FailingTask(
                name=valid(each.task.task_id or each.task.place),
                first_ago=now - each.since,
                latest_reason=each.failure.reason,
            )
            for each in stubborn[:_FAILING_TASKS_NAMED]
        ],
        source_full=pooled.family.ceiling.slots < pooled.capacity,
        retiring=served.retiring,
        idle_timeout=served.table.idle_timeout,
        replay=served.table.replay,
        sized_by=_sized_by(pooled),
        episode_memory=math.ceil(workers.episode_memory / MIB),
    )


def _sized_by(bundle: Bundle) -> str:
    if not bundle.capacity:
        return ""
    return bundle.bound or ("capacity" if bundle.capacity == bundle.limits.capacity else "slots")


def _open_episodes(bundle: Bundle) -> int:
    return sum(account.episodes for account in bundle.accounts.values())


def _failing(bundle: Bundle) -> str:
    """A few broken tasks say nothing of the bundle. One after another must have failed, on every worker."""
    workers = bundle.at_large()
    is_failing = bool(workers) and all(worker.breaker.is_failing for worker in workers)
    failure = bundle.retries.latest_failure if is_failing else None
    return f"deploys keep failing. The last cause: {failure.reason}" if failure else ""


def _count_slots(bundle: Bundle, total: pb.Usage, jobs: dict[str, pb.Usage], now: float) -> None:
    # Counted in Python first: a message's fields are too slow for a walk over thousands.
    states: Counter[tuple[str, SlotState, bool]] = Counter()
    idle: dict[str, list[float]] = {}
    for slot in bundle.slots():
        job = slot.account.job.name if slot.account else ""
        states[job, slot.state, slot.is_lent] += 1
        if slot.episode and slot.episode in bundle.idle:
            idle.setdefault(job, []).append(bundle.idle.since[slot.episode])
    for (job, state, is_lent), count in states.items():
        for usage in (total, jobs.get(job, pb.Usage())):
            if is_lent:
                usage.lent += count
            else:
                usage.slots[state] += count
    for job, times in idle.items():
        for usage in (total, jobs.get(job, pb.Usage())):
            usage.idle += len(times)
            usage.oldest_idle = max(usage.oldest_idle, now - min(times))


def _count_queue(bundle: Bundle, total: pb.Usage, jobs: dict[str, pb.Usage], now: float) -> None:
    total.queued += len(bundle.waiting)
    total.held += len(bundle.unanswered)
    queued = Counter([episode.account for episode in bundle.waiting.since])
    unanswered = Counter([episode.account for episode in bundle.unanswered.since])
    for episode, since in bundle.waiting.since.items():  # oldest first, and only until each job has been met
        if episode.account in queued:
            usage = jobs.get(episode.job, pb.Usage())
            usage.queued += queued.pop(episode.account)
            usage.held += unanswered[episode.account]
            usage.oldest_wait = max(usage.oldest_wait, now - since)
            total.oldest_wait = max(total.oldest_wait, now - since)
        if not queued:
            break


def _or_zero(limit: float) -> int:
    return 0 if math.isinf(limit) else int(limit)
