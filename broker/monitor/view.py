"""A status as lines and tables of plain text. The terminal and the page only lay these out, so they cannot differ.

Every name and reason in a view is printable and of bounded length. None of it is markup.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

from broker.console.text import counted, printable
from broker.core.incidents import IncidentKind
from broker.core.results import OTHER_KINDS
from broker.episodes import MAX_REASON_LENGTH, MIB, Health
from broker.monitor.advice import advice_on_speed, condition_of, condition_of_advice
from broker.monitor.trouble import (
    Condition,
    Facts,
    Trouble,
    by_bundle,
    latest_rate,
    share_of,
    stray_trouble,
    troubles_of,
)
from broker.monitor.wording import ago, clock, duration, excerpt, percent
from broker.play.phases import Phase
from broker.pool.sizing import Bound
from broker.pool.state import SlotState
from broker.wire import broker_pb2 as pb

STATES = tuple(map(str, SlotState))
PHASES = tuple(phase.name.lower() for phase in Phase)
_MASKS_LISTED = 10
_INCIDENTS_LISTED = 15
_ALL_JOBS = "(all)"
_NO_BUNDLE = "(no bundle)"
_BY_MEMORY = (Bound.CAUTION, Bound.MEMORY)
_SIZED_BY = {"capacity": "--capacity", "slots": "the workers' slots", "cpu": "CPU", "workers": "the workers' own CPU"}
_NOTHING = "-"


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    names: int = 1
    """How many of the columns, from the left, hold words. The others hold figures."""


@dataclass(frozen=True)
class Note:
    text: str
    condition: Condition | None = None
    reason: str = ""
    """One line."""
    whole_reason: str = ""
    """With its line breaks. Empty if `reason` is all of it."""
    episode: str = ""
    at: str = ""
    """The time of an incident."""
    episodes: dict[str, str] = field(default_factory=dict)
    """For masks: the filters that find them all."""


@dataclass(frozen=True)
class Brief:
    """What the overview says of a bundle."""

    key: str
    """Its name as it is, for links only."""
    name: str
    condition: Condition
    summary: str
    figures: dict[str, str]
    notes: list[Note]
    """Its trouble, then its advice."""


@dataclass(frozen=True)
class Overview:
    headline: str
    notices: list[Note]
    bundles: list[Brief]
    """Worst first."""
    incidents: list[Note]


@dataclass(frozen=True)
class Detail:
    """The rest of what is shown of a bundle."""

    tables: list[Table]
    masks: list[Note]
    workers: Table


def overview_of(status: pb.StatusResponse) -> Overview:
    troubles = list(stray_trouble(status))
    if status.journal_error:
        troubles.append(Trouble(Condition.FAILING, "The journal has stopped.", status.journal_error))
    if status.draining:
        troubles.append(Trouble(Condition.TROUBLED, "The broker is draining, and takes no new episodes."))
    notices = list(map(_note_of, troubles))
    if status.strays.masked and not status.strays.last_minutes.masked:
        latest = min(status.strays.masked, key=lambda masked: masked.latest_ago)
        notices.append(_mask(_NO_BUNDLE, latest, status.strays))
    # Shares are rounded, so that bundles do not keep changing places.
    by_masks = sorted(by_bundle(status), key=lambda facts: -round(share_of(latest_rate(facts.bundle.usage)), 1))
    bundles = sorted(map(_brief, by_masks), key=lambda brief: brief.condition.rank)
    incidents = [_incident(incident, status.at) for incident in _worth_listing(list(status.incidents))]
    return Overview(_headline(bundles), notices, bundles, incidents)


def detail_of(facts: Facts) -> Detail:
    bundle = facts.bundle
    total = bundle.usage
    jobs = [(job.name, job.usage) for job in bundle.jobs]
    # Warm slots belong to no job, so even a single job's row may not tell all.
    alone = len(jobs) == 1 and dict(bundle.jobs[0].usage.slots) == dict(total.slots)
    rows = jobs if alone else [*jobs, (_ALL_JOBS, total)]
    now = Table("Slots and queue", ("job", "queued", "oldest wait", *STATES), [_now(*row) for row in rows])
    results = Table(
        "Results, and a recent episode's time",
        ("job", "reward", "lately", "scored", "masked", *PHASES),
        [_results(*row) for row in rows],
    )
    jobs_have_every_mask = sum(masked_in(usage) for _, usage in jobs) == masked_in(total)
    masks = [(job, each, usage) for job, usage in (jobs if jobs_have_every_mask else rows) for each in usage.masked]
    masks.sort(key=lambda mask: mask[1].latest_ago)
    unready_first = sorted(facts.workers, key=lambda worker: worker.health == Health.READY)
    columns = ("worker", "host", "health", "pid", "slots")
    workers = Table(f"Workers of {excerpt(bundle.name)}", columns, list(map(_worker, unready_first)), names=3)
    notes = [
        replace(
            _mask(job, masked, usage), episodes=_filters_for(bundle.name, job if usage is not total else "", masked)
        )
        for job, masked, usage in masks[:_MASKS_LISTED]
    ]
    return Detail([now, results, *_containers(facts)], notes, workers)


def masked_in(usage: pb.Usage) -> int:
    return sum(masked.count for masked in usage.masked)


# Notes


def _note(text: str, condition: Condition | None, reason: str, episode: str, at: str = "") -> Note:
    line = excerpt(" ".join(reason.split()))
    whole = "\n".join(map(printable, reason[:MAX_REASON_LENGTH].split("\n")))
    return Note(text, condition, line, "" if whole == line else whole, excerpt(episode), at)


def _note_of(trouble: Trouble) -> Note:
    return _note(trouble.text, trouble.condition, trouble.reason, trouble.episode)


def _mask(job: str, masked: pb.Masked, usage: pb.Usage) -> Note:
    share = percent(masked.count, masked_in(usage) + usage.scored)
    text = f"{excerpt(job)}: {masked.count} {excerpt(masked.kind)} ({share}), the latest {ago(masked.latest_ago)}"
    return _note(text, None, masked.latest_reason, masked.latest_episode)


def _filters_for(bundle: str, job: str, masked: pb.Masked) -> dict[str, str]:
    return {"bundle": bundle, "job": job, "verdict": "masked" if masked.kind == OTHER_KINDS else masked.kind}


def _worth_listing(incidents: list[pb.Incident]) -> list[pb.Incident]:
    """The newest, and always the start, since every count runs from it."""
    older = incidents[_INCIDENTS_LISTED:]
    return incidents[:_INCIDENTS_LISTED] + [each for each in older if each.kind == IncidentKind.STARTED]


def _incident(incident: pb.Incident, status_at: float) -> Note:
    workers = counted(incident.count, "worker")
    wordings: dict[str, str] = {
        IncidentKind.STARTED: "The broker restarted" if incident.detail else "The broker started",
        IncidentKind.PAUSED: "The broker was paused",
        IncidentKind.RELOADED: "Reloaded",
        IncidentKind.RELOAD_REFUSED: "A reload was refused (see the broker's log)",
        IncidentKind.WORKER_SILENT: f"{workers} fell silent",
        IncidentKind.WORKER_LOST: f"{workers} lost",
        IncidentKind.REPLAYED: f"{counted(incident.count, 'episode')} replayed",
    }
    text = wordings.get(incident.kind) or excerpt(incident.kind)
    if incident.bundle:
        text = f"{excerpt(incident.bundle)}: {text}"
    lasted = incident.first_ago - incident.latest_ago
    if lasted >= 1:
        text += f" within {duration(lasted)}"
    text += f", {ago(incident.latest_ago)}"
    return _note(text, None, incident.detail, incident.episode, clock(status_at - incident.latest_ago))


# Bundles


def _headline(bundles: list[Brief]) -> str:
    conditions = Counter(brief.condition for brief in bundles)
    parts = (f"{'all' if count == len(bundles) else count} {condition}" for condition, count in conditions.items())
    return f"{counted(len(bundles), 'bundle')}: {', '.join(parts)}"


def _brief(facts: Facts) -> Brief:
    bundle = facts.bundle
    usage = bundle.usage
    notes = list(map(_note_of, troubles_of(facts)))
    if advice := advice_on_speed(facts):
        notes.append(Note(printable(advice), condition_of_advice(advice)))
    rate = latest_rate(usage)
    figures = {
        "slots": f"{min(sum(usage.slots.values()), bundle.capacity)}/{bundle.capacity}",
        "queued": str(usage.queued),
        "scored": str(usage.scored),
        "masked lately": percent(rate.masked, rate.ended) if rate.ended else _NOTHING,
    }
    return Brief(bundle.name, excerpt(bundle.name), condition_of(facts), _summary(facts), figures, notes)


def _summary(facts: Facts) -> str:
    bundle = facts.bundle
    usage = bundle.usage
    in_use = sum(usage.slots.values())
    parts = [f"{min(in_use, bundle.capacity)} of {bundle.capacity} slots in use"]
    if in_use > bundle.capacity:  # a group has been scored together, or the capacity has been lowered
        parts.append(f"{in_use - bundle.capacity} more finishing")
    if usage.lent:
        parts.append(f"{usage.lent} waiting for their groups")
    parts.append(f"{usage.queued} queued")
    if facts.status.total_capacity:
        parts.append(f"{facts.status.total_capacity} slots across bundles")
    if bundle.source_full:
        parts.append("the source is full")
    elif bundle.sized_by:
        each = f" at {bundle.episode_memory:,} MiB an episode" if bundle.sized_by in _BY_MEMORY else ""
        parts.append(f"sized by {_SIZED_BY.get(bundle.sized_by, excerpt(bundle.sized_by))}{each}")
    if bundle.version:
        parts.append(f"version {excerpt(bundle.version)}")
    parts += [f"{count} still on {excerpt(name)}" for name, count in sorted(bundle.earlier_versions.items())]
    if bundle.retiring:
        parts.append("retiring")
    return ", ".join(parts)


def _containers(facts: Facts) -> list[Table]:
    """As their workers last saw them."""
    used = [worker.sandboxes for worker in facts.workers if worker.sandboxes.count]
    if not used:
        return []
    sizes = (
        sum(each.memory for each in used),
        max(each.most_memory for each in used),
        sum(each.disk for each in used),
        max(each.most_disk for each in used),
    )
    counts = (sum(each.count for each in used), sum(each.processes for each in used))
    row = (*(f"{count:,}" for count in counts), *(f"{size / MIB:,.0f}" for size in sizes))
    columns = ("open", "processes", "memory", "most of one", "disk", "most of one")
    return [Table("Containers, and what they use in MiB", columns, [row], names=0)]


def _worker(worker: pb.WorkerStatus) -> tuple[str, ...]:
    names = map(excerpt, (worker.id, worker.host or _NOTHING, worker.health))
    return *names, str(worker.pid or _NOTHING), f"{worker.held}/{worker.slots}"


def _now(name: str, usage: pb.Usage) -> tuple[str, ...]:
    wait = duration(usage.oldest_wait) if usage.queued else _NOTHING
    return excerpt(name), str(usage.queued), wait, *(str(usage.slots.get(state, 0)) for state in STATES)


def _results(name: str, usage: pb.Usage) -> tuple[str, ...]:
    masked = masked_in(usage)
    timed = any(usage.recent_seconds.values())
    return (
        excerpt(name),
        *(f"{mean:.4g}" if usage.scored else _NOTHING for mean in (usage.mean_reward, usage.recent_reward)),
        str(usage.scored),
        percent(masked, masked + usage.scored) if masked + usage.scored else _NOTHING,
        *(duration(usage.recent_seconds.get(phase, 0)) if timed else _NOTHING for phase in PHASES),
    )
