"""What is wrong with a bundle, read off the status alone, so that the broker, the terminal and the page agree.

Trouble costs episodes or keeps them from starting. What only makes them slow is left to `advice.py`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from broker.console.text import counted
from broker.core.incidents import LATELY, IncidentKind
from broker.episodes import Health, Kind
from broker.monitor.wording import age, ago, duration, excerpt, percent
from broker.wire import broker_pb2 as pb

TRY_THE_SOURCE = "Try the source with `episode-broker check`."
_FAILING_SHARE = 0.5
_TOLERATED_SHARE = 0.01
_SHORTEST_RUN = 5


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

    def workers_that_are(self, health: Health) -> list[pb.WorkerStatus]:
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
        episodes = counted(usage.last_minutes.masked, "episode")
        text = (
            f"Masked outside any bundle: {episodes} in the last {age(usage.last_minutes.first_ago)}. {_about(latest)}"
        )
        yield Trouble(Condition.FAILING, text, latest.latest_reason, latest.latest_episode)


def latest_rate(usage: pb.Usage) -> pb.MaskRate:
    """Of the last episodes, without those from before a run of masks began, which in a slow bundle are most."""
    minutes = usage.last_minutes
    is_a_run = minutes.masked >= _SHORTEST_RUN
    return minutes if is_a_run and minutes.ended < usage.last_episodes.ended else usage.last_episodes


def share_of(rate: pb.MaskRate) -> float:
    return rate.masked / rate.ended if rate.ended else 0.0


# Masks


def _masks(bundle: pb.BundleStatus) -> Iterator[Trouble]:
    usage = bundle.usage
    failing_jobs = [job for job in bundle.jobs if _is_failing(job.usage) and _stands_out(job.usage, usage)]
    if _is_failing(usage):
        yield _masked(Condition.FAILING, "Masked", usage)
    elif failing_jobs:
        job = max(failing_jobs, key=lambda job: job.usage.last_minutes.masked)
        others = f" and {counted(len(failing_jobs) - 1, 'other')}" if len(failing_jobs) > 1 else ""
        yield _masked(Condition.TROUBLED, f'Masked in job "{excerpt(job.name)}"{others}', job.usage)
    elif usage.last_minutes.masked:
        share = max(share_of(latest_rate(usage)), share_of(_longer_rate(usage)))
        yield _masked(Condition.TROUBLED if share > _TOLERATED_SHARE else Condition.HEALTHY, "Masked", usage)
    elif share_of(usage.last_episodes) >= _FAILING_SHARE:  # time alone does not show that it has been mended
        yield _masked(Condition.TROUBLED, "Masked", usage)


def _is_failing(usage: pb.Usage) -> bool:
    return bool(usage.last_minutes.masked) and share_of(latest_rate(usage)) >= _FAILING_SHARE


def _stands_out(job: pb.Usage, bundle: pb.Usage) -> bool:
    """Naming a job that fails little more than the others would point away from the cause."""
    return share_of(latest_rate(job)) >= 2 * share_of(latest_rate(bundle))


def _longer_rate(usage: pb.Usage) -> pb.MaskRate:
    """That of the last minutes, if they reach further back than the last episodes. Otherwise it is empty."""
    return usage.last_minutes if usage.last_minutes.ended > usage.last_episodes.ended else pb.MaskRate()


def _masked(condition: Condition, heading: str, usage: pb.Usage) -> Trouble:
    rate = latest_rate(usage)
    longer = _longer_rate(usage)
    text = f"{heading}: {rate.masked} of the last {counted(rate.ended, 'episode')} ({percent(rate.masked, rate.ended)})"
    if longer.ended:
        share = percent(longer.masked, longer.ended)
        text += f", and {longer.masked} of {longer.ended} ({share}) in the last {age(longer.first_ago)}"
    elif usage.last_minutes.masked == rate.masked > 1:
        text += f", the first {ago(usage.last_minutes.first_ago)}"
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
    elif facts.workers_that_are(Health.READY) or facts.workers_that_are(Health.SILENT):
        return
    elif facts.workers_that_are(Health.JOINING):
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
        text = f"{which} cannot start: its deploys have been failing for {age(task.first_ago)}."
        yield Trouble(Condition.TROUBLED, text, task.latest_reason)
    unnamed = bundle.failing_task_count - len(bundle.failing_tasks)
    if unnamed:
        yield Trouble(Condition.TROUBLED, f"{counted(unnamed, 'more task')} cannot start either.")


def _silence(facts: Facts) -> Iterator[Trouble]:
    silent = facts.workers_that_are(Health.SILENT)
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
    yield Trouble(Condition.TROUBLED if facts.workers_that_are(Health.READY) else Condition.FAILING, text)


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
