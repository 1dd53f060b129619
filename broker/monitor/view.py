"""A status as lines and tables of plain text. The terminal and the page only lay these out, so they cannot differ.

Every name and reason in a view is printable and of bounded length. None of it is markup.
"""

from dataclasses import dataclass

from broker.console.text import printable
from broker.monitor.wording import duration, excerpt, percent
from broker.wire import broker_pb2 as pb

STATES = ("starting", "warm", "active", "scoring", "closing")
PHASES = ("queue", "deploy", "tools", "scoring", "model")
_ALL_JOBS = "(all)"
_NOTHING = "-"


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    names: int = 1
    """How many of the columns, from the left, hold words. The others hold figures."""


@dataclass(frozen=True)
class MaskLine:
    job: str
    kind: str
    rate: str
    reason: str


@dataclass(frozen=True)
class BundleView:
    name: str
    summary: str
    advice: str
    tables: list[Table]
    masks: list[MaskLine]


@dataclass(frozen=True)
class View:
    notices: list[str]
    bundles: list[BundleView]
    workers: Table


def view_of(status: pb.StatusResponse) -> View:
    notices = ["The broker is draining, and takes no new episodes."] if status.draining else []
    if status.journal_error:
        notices.append(f"The journal has stopped: {excerpt(status.journal_error)}")
    bundles = [_bundle(bundle, status) for bundle in status.bundles]
    unready_first = sorted(status.workers, key=lambda worker: worker.health == "ready")
    columns = ("worker", "bundle", "host", "health", "pid", "slots")
    return View(notices, bundles, Table("Workers", columns, list(map(_worker, unready_first)), names=4))


def masked_in(usage: pb.Usage) -> int:
    return sum(masked.count for masked in usage.masked)


def _worker(worker: pb.WorkerStatus) -> tuple[str, ...]:
    names = map(excerpt, (worker.id, worker.bundle, worker.host or _NOTHING, worker.health))
    return *names, str(worker.pid or _NOTHING), f"{worker.held}/{worker.slots}"


def _bundle(bundle: pb.BundleStatus, status: pb.StatusResponse) -> BundleView:
    total = bundle.usage
    summary = [f"{sum(total.slots.values())} of {bundle.capacity} slots in use", f"{total.queued} queued"]
    if status.total_capacity:
        summary.append(f"{status.total_capacity} slots across bundles")
    if bundle.source_full:
        summary.append("the source is full")
    if bundle.version:
        summary.append(f"version {excerpt(bundle.version)}")
    summary += [f"{count} still on {excerpt(name)}" for name, count in sorted(bundle.earlier_versions.items())]
    if bundle.retiring:
        summary.append("retiring")
    jobs = [(excerpt(job.name), job.usage) for job in bundle.jobs]
    # Warm slots belong to no job, so even a single job's row may not tell all.
    alone = len(jobs) == 1 and dict(bundle.jobs[0].usage.slots) == dict(total.slots)
    rows = jobs if alone else [*jobs, (_ALL_JOBS, total)]
    now = Table("Slots and queue", ("job", *STATES, "queued", "oldest wait"), [_now(*row) for row in rows])
    results = Table(
        "Results, and a recent episode's time",
        ("job", "scored", "reward", "masked", *PHASES),
        [_results(*row) for row in rows],
    )
    jobs_have_every_mask = sum(masked_in(usage) for _, usage in jobs) == masked_in(total)
    masks = [
        MaskLine(name, excerpt(masked.kind), _rate(masked.count, usage), excerpt(masked.latest_reason))
        for name, usage in (jobs if jobs_have_every_mask else rows)
        for masked in usage.masked
    ]
    return BundleView(excerpt(bundle.name), ", ".join(summary), printable(bundle.advice), [now, results], masks)


def _now(name: str, usage: pb.Usage) -> tuple[str, ...]:
    wait = duration(usage.oldest_wait) if usage.queued else _NOTHING
    return name, *(str(usage.slots.get(state, 0)) for state in STATES), str(usage.queued), wait


def _results(name: str, usage: pb.Usage) -> tuple[str, ...]:
    masked = masked_in(usage)
    timed = any(usage.recent_seconds.values())
    return (
        name,
        str(usage.scored),
        f"{usage.mean_reward:.4g}" if usage.scored else _NOTHING,
        percent(masked, masked + usage.scored) if masked + usage.scored else _NOTHING,
        *(duration(usage.recent_seconds.get(phase, 0)) if timed else _NOTHING for phase in PHASES),
    )


def _rate(count: int, usage: pb.Usage) -> str:
    return f"{count} ({percent(count, masked_in(usage) + usage.scored)})"
