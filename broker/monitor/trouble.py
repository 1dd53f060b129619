"""What is wrong with a bundle, read off the status alone, so that the broker, the terminal and the page agree.

Trouble costs episodes or keeps them from starting. What only makes them slow is left to `advice.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from broker.episodes import Kind
from broker.monitor.wording import ago, counted, duration, excerpt, percent
from broker.wire import broker_pb2 as pb

LATELY = 300.0
"""Seconds for which what has happened still counts."""
TRY_THE_SOURCE = "Try the source with `episode-broker check`."
_FAILING_SHARE = 0.5
_TOLERATED_SHARE = 0.01


class Condition(StrEnum):
    """Worst first."""

    FAILING = auto()
    TROUBLED = auto()
    SLOW = auto()
    IDLE = auto()
    HEALTHY = auto()

    @property
    def rank(self) -> int:
        return list(Condition).index(self)


class IncidentKind(StrEnum):
    STARTED = auto()
    RELOADED = auto()
    RELOAD_REFUSED = auto()
    WORKER_SILENT = auto()
    WORKER_LOST = auto()
    REPLAYED = auto()


class Trouble(NamedTuple):
    condition: Condition
    text: str
    reason: str = ""
    """In other people's words, of any length."""
    episode: str = ""
    """One that shows it."""


@dataclass(frozen=True)
class Facts:
    """One bundle's part of a status."""

    status: pb.StatusResponse
    bundle: pb.BundleStatus
    workers: list[pb.WorkerStatus] = field(default_factory=list)
    incidents: list[pb.Incident] = field(default_factory=list)

    def workers_that_are(self, health: str) -> list[pb.WorkerStatus]:
        return [worker for worker in self.workers if worker.health == health]

    def lately(self, *kinds: IncidentKind) -> list[pb.Incident]:
        return [each for each in self.incidents if each.kind in kinds and each.latest_ago < LATELY]


def by_bundle(status: pb.StatusResponse) -> list[Facts]:
    found = {bundle.name: Facts(status, bundle) for bundle in status.bundles}
    for worker in status.workers:
        if worker.bundle in found:
            found[worker.bundle].workers.append(worker)
    for incident in status.incidents:
        if incident.bundle in found:
            found[incident.bundle].incidents.append(incident)
    return list(found.values())


def troubles_of(facts: Facts) -> list[Trouble]:
    """Worst first, and masks first among equals."""
    found = [*_masks(facts.bundle), *_silence(facts), *blockage(facts), *_failing_tasks(facts.bundle), *_losses(facts)]
    return sorted(found, key=lambda trouble: trouble.condition.rank)


def stray_trouble(status: pb.StatusResponse) -> Iterator[Trouble]:
    usage = status.strays
    if usage.last_minutes.masked:
        latest = _latest_mask(usage)
        text = f"Masked outside any bundle: {counted(usage.last_minutes.masked, 'episode')} since "
        text += f"{ago(usage.last_minutes.first_ago)}. {_about(latest)}"
        yield Trouble(Condition.FAILING, text, latest.latest_reason, latest.latest_episode)


def share_of(rate: pb.MaskRate) -> float:
    return rate.masked / rate.ended if rate.ended else 0.0


# Masks


def _masks(bundle: pb.BundleStatus) -> Iterator[Trouble]:
    usage = bundle.usage
    is_recent = bool(usage.last_minutes.masked)
    if share_of(usage.last_episodes) >= _FAILING_SHARE:
        # Time alone does not show that it has been mended.
        yield _masked(Condition.FAILING if is_recent else Condition.TROUBLED, "Masked", usage)
        return
    failing_jobs = [job for job in bundle.jobs if _is_failing(job.usage)]
    if failing_jobs and len(bundle.jobs) > 1:
        job = max(failing_jobs, key=lambda job: job.usage.last_minutes.masked)
        others = f" and {counted(len(failing_jobs) - 1, 'other')}" if len(failing_jobs) > 1 else ""
        yield _masked(Condition.TROUBLED, f'Masked in job "{excerpt(job.name)}"{others}', job.usage)
    elif is_recent:
        is_rare = max(map(share_of, _rates(usage))) <= _TOLERATED_SHARE
        yield _masked(Condition.HEALTHY if is_rare else Condition.TROUBLED, "Masked", usage)


def _is_failing(usage: pb.Usage) -> bool:
    return bool(usage.last_minutes.masked) and share_of(usage.last_episodes) >= _FAILING_SHARE


def _rates(usage: pb.Usage) -> list[pb.MaskRate]:
    """The minutes begin with a mask, so they tell something only when they reach further back than the episodes."""
    reach_further = usage.last_minutes.ended > usage.last_episodes.ended
    return [usage.last_episodes, usage.last_minutes] if reach_further else [usage.last_episodes]


def _masked(condition: Condition, heading: str, usage: pb.Usage) -> Trouble:
    last, *longer = _rates(usage)
    text = f"{heading}: {last.masked} of the last {counted(last.ended, 'episode')} ({percent(last.masked, last.ended)})"
    for rate in longer:
        text += f", and {rate.masked} of {rate.ended} ({percent(rate.masked, rate.ended)})"
    if longer or usage.last_minutes.masked >= max(2, last.masked):
        text += f" since {ago(usage.last_minutes.first_ago)}"
    latest = _latest_mask(usage)
    return Trouble(condition, f"{text}. {_about(latest)}", latest.latest_reason, latest.latest_episode)


def _latest_mask(usage: pb.Usage) -> pb.Masked:
    return min((each for each in usage.masked if each.kind != Kind.CLOSED), key=lambda each: each.latest_ago)


def _about(latest: pb.Masked) -> str:
    return f"The latest was {excerpt(latest.kind)}, {ago(latest.latest_ago)}."


# Deploys and workers


def blockage(facts: Facts) -> Iterator[Trouble]:
    """Why no episode of the bundle can start, if none can."""
    bundle = facts.bundle
    if facts.status.draining or bundle.retiring:
        return
    if bundle.failing:
        yield Trouble(Condition.FAILING, f"Episodes cannot start. {TRY_THE_SOURCE}", bundle.failing)
    elif facts.workers_that_are("ready") or facts.workers_that_are("silent"):
        return
    elif facts.workers_that_are("joining"):
        condition = Condition.SLOW if bundle.usage.queued else Condition.IDLE
        yield Trouble(condition, "No worker is ready yet: one is starting.")
    elif bundle.usage.queued:
        yield Trouble(Condition.FAILING, "No worker is ready. Start one with `episode-broker worker`.")
    else:
        yield Trouble(Condition.IDLE, "No worker is ready, and no episode waits for one.")


def _failing_tasks(bundle: pb.BundleStatus) -> Iterator[Trouble]:
    if bundle.failing:
        return
    for task in bundle.failing_tasks:
        which = f'Task "{excerpt(task.name)}"' if task.name else "A row"
        text = f"{which} cannot start: its deploys have failed since {ago(task.first_ago)}."
        yield Trouble(Condition.TROUBLED, text, task.latest_reason)
    unnamed = bundle.failing_task_count - len(bundle.failing_tasks)
    if unnamed:
        yield Trouble(Condition.TROUBLED, f"{counted(unnamed, 'more task')} cannot start either.")


def _silence(facts: Facts) -> Iterator[Trouble]:
    silent = facts.workers_that_are("silent")
    if not silent:
        return
    worker = max(silent, key=lambda each: each.silent_for)
    text = (
        f"Worker {excerpt(worker.id)} (pid {worker.pid} on {excerpt(worker.host) or 'an unknown host'}) has been "
        f"silent for {duration(worker.silent_for)}, with {counted(worker.held, 'slot')} in use. "
        "It is frozen, cut off, or blocked by the environment's code."
    )
    if len(silent) > 1:
        text += f" In all, {len(silent)} workers are silent."
    yield Trouble(Condition.TROUBLED if facts.workers_that_are("ready") else Condition.FAILING, text)


def _losses(facts: Facts) -> Iterator[Trouble]:
    lost = facts.lately(IncidentKind.WORKER_LOST)
    replayed = facts.lately(IncidentKind.REPLAYED)
    parts = []
    if lost:
        parts.append(f"lost {counted(sum(each.count for each in lost), 'worker')}, {ago(lost[0].latest_ago)}")
    if replayed:
        episodes = counted(sum(each.count for each in replayed), "episode")
        parts.append(f"replayed {episodes}, {ago(replayed[0].latest_ago)}")
    if parts:
        text = ", and ".join(parts).capitalize() + "."
        yield Trouble(Condition.TROUBLED, text, lost[0].detail if lost else "", replayed[0].episode if replayed else "")
