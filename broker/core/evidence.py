"""What advice needs to know of a bundle beyond its status: where its time goes, and what holds its queue back."""

from collections.abc import Container

from broker.core.bundles import Served
from broker.core.loop import EffectLoop
from broker.core.workers import BundleWorkers
from broker.monitor.advice import Evidence, Holdup, Limit, Supply, forsaken_after, most_on_ray
from broker.play.phases import Phase, by_phase, no_time
from broker.play.play import Play
from broker.pool.pool import Pool
from broker.pool.state import Bundle


def note_holdup(pool: Pool, workers: BundleWorkers, busy_hosts: Container[str], elapsed: float, now: float) -> None:
    """Call on every tick, so that the cause of a queue is still known when the queue has gone."""
    served = workers.served
    bundle = served.pooled
    limit = _limit(pool, bundle, now)
    if limit is None:
        return
    holdup = Holdup(
        limit,
        job=_most_held_back(bundle) if limit is Limit.JOB_CAP else "",
        supply=_supply(workers),
        offered=_offered(bundle),
        was_short_of_cpu=_is_short_of_cpu(bundle, busy_hosts),
    )
    served.results.holdups.note(holdup._replace(size=_size(holdup, pool, served)), elapsed, now)


def evidence_of(loop: EffectLoop, workers: BundleWorkers, busy_hosts: Container[str], now: float) -> Evidence:
    served = workers.served
    bundle = served.pooled
    placed = [slot.episode for slot in bundle.slots() if slot.episode]
    jobs = {episode.lane.job for episode in placed}
    paces = {job.name: served.results.of_job(job.name).lately(now) for job in jobs}
    patience = {job.name: forsaken_after(paces[job.name], job.long_turn) for job in jobs}
    forsaken: dict[str, list[float]] = {}
    spent: list[list[float]] = []
    for episode in placed:
        silence = now - bundle.idle.since.get(episode, now)
        # With no queue and no pace to compare with, a long first turn is the likelier cause.
        if silence >= patience[episode.job] and (paces[episode.job] or bundle.waiting):
            forsaken.setdefault(episode.job, []).append(silence)
        else:
            spent.append(_spent(loop.episodes[episode.id].play, now))
    means = [sum(seconds) / len(spent) for seconds in zip(*spent, strict=True)] or no_time()
    is_held_up = _limit(loop.pool, bundle, now) is not None
    if is_held_up:
        means[Phase.QUEUE] = max(means[Phase.QUEUE], now - bundle.waiting.since[bundle.waiting.oldest()])
    return Evidence(
        served.table,
        served.own_settings,
        ended=served.results.total.lately(now),
        open=by_phase(means),
        holdup=_standing_holdup(loop.pool, served, now),
        is_held_up=is_held_up,
        is_short_of_cpu=_is_short_of_cpu(bundle, busy_hosts),
        forsaken=forsaken,
    )


def _limit(pool: Pool, bundle: Bundle, now: float) -> Limit | None:
    if not bundle.waiting:
        return None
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


def _most_held_back(bundle: Bundle) -> str:
    return max(bundle.lanes, key=lambda job: len(bundle.lanes[job].in_line))


def _size(holdup: Holdup, pool: Pool, served: Served) -> float:
    """What its limit is now. 0 where it is nothing that the broker can see raised."""
    bundle = served.pooled
    match holdup.limit:
        case Limit.CAPACITY:
            return bundle.limits.capacity
        case Limit.WORKER_SLOTS if holdup.supply is Supply.MAX_WORKERS:
            return max(_offered(bundle), most_on_ray(served.table) * served.table.ray_slots)
        case Limit.WORKER_SLOTS:
            return _offered(bundle)
        case Limit.TOTAL_CAPACITY:
            return pool.total
        case Limit.JOB_CAP:
            return pool.share(holdup.job).cap
        case Limit.MAX_DEPLOYS:
            return bundle.limits.max_deploys or 0
        case Limit.SOURCE | Limit.NO_WORKER:
            return 0


def _standing_holdup(pool: Pool, served: Served, now: float) -> Holdup | None:
    """A limit that has been raised since says nothing of the next step."""
    holdups = served.results.holdups.longest_first(now)
    return next((each for each in holdups if _size(each, pool, served) <= each.size), None)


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


def _is_short_of_cpu(bundle: Bundle, busy_hosts: Container[str]) -> bool:
    hosts = {worker.host for worker in bundle.workers.values() if worker.usable}
    return bool(hosts) and all(host in busy_hosts for host in hosts)


def _spent(play: Play, now: float) -> list[float]:
    spent = play.stopwatch.read(now)
    if not play.has_been_used:
        spent[Phase.DEPLOY] = 0  # the model is on its first turn, so nobody has waited for the deploy
    return spent
