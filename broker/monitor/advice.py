"""One line on why a bundle's rollouts wait, and what to change. Nothing is said unless the cause is plain.

The first rule that holds wins: episodes cannot start; idle episodes hold the slots; deploys, tools or scoring take
most of the time; episodes queue; the model takes most of the time.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from broker.monitor.wording import duration, excerpt, percent
from broker.wire import broker_pb2 as pb

_NOTICEABLE = 0.5
"""Seconds of an episode below which nothing is called slow."""
# The share of an episode's time from which a phase is named, and of a bundle's slots from which idle episodes are.
_SLOW_SHARE = 0.5
_QUEUE_SHARE = 0.2
_MODEL_SHARE = 2 / 3
_IDLE_SHARE = 0.25
_SLOW = {
    "deploy": ("Slow deploys", "Deploy ahead of each step with `episode-broker warm`, or make the start-up lighter."),
    "tools": ("Slow tools", "Raise --workers if they are short of CPU; `episode-broker episodes ID` times each call."),
    "scoring": ("Slow scoring", "Speed up the verifier, or raise --workers if they are short of CPU."),
}


class Limit(Enum):
    """What keeps a queued episode from a slot."""

    CAPACITY = auto()
    WORKER_SLOTS = auto()
    TOTAL_CAPACITY = auto()
    JOB_CAP = auto()
    SOURCE = auto()
    MAX_DEPLOYS = auto()
    NO_WORKER = auto()


@dataclass(frozen=True)
class Evidence:
    """What the broker knows of a bundle beyond its status."""

    ended: Mapping[str, float] = field(default_factory=dict)
    """Mean seconds by phase of the episodes that have just ended, if any have."""
    open: Mapping[str, float] = field(default_factory=dict)
    """The same of open episodes so far, so that advice need not wait for one to end."""
    limit: Limit | None = None
    """What has mostly held the queue back of late."""
    forsaken: int = 0
    """Slots whose episode has been idle for longer than `forsaken_after`."""


def forsaken_after(ended: Mapping[str, float]) -> float:
    """Seconds of silence that the model's usual pace does not explain."""
    return max(10.0, 5 * ended["model"]) if ended else 60.0


def advise(bundle: pb.BundleStatus, status: pb.StatusResponse, evidence: Evidence) -> str:
    if status.draining or bundle.retiring:
        return ""
    return _cannot_start(bundle, status) or _idle(bundle, evidence) or _slow(bundle, status, evidence)


def _cannot_start(bundle: pb.BundleStatus, status: pb.StatusResponse) -> str:
    if bundle.failing:
        cause = excerpt(bundle.failing).removesuffix(".")
        return f"Episodes cannot start: {cause}. Try the source with `episode-broker check`."
    health = {worker.health for worker in status.workers if worker.bundle == bundle.name}
    if "ready" in health:
        return ""
    if "joining" in health:
        return "No worker is ready yet: one is starting."
    return "No worker is ready. Start one with `episode-broker worker`, or raise --workers."


def _idle(bundle: pb.BundleStatus, evidence: Evidence) -> str:
    if evidence.forsaken < max(1, _IDLE_SHARE * bundle.capacity):
        return ""
    # With no queue and no pace to compare with, a long first turn is the likelier cause.
    if not (bundle.usage.queued or evidence.ended):
        return ""
    return (
        f"Idle episodes: {evidence.forsaken} of {bundle.capacity} slots have had no request for up to "
        f"{duration(bundle.usage.oldest_idle)}. If their rollouts are gone, lower --idle-timeout "
        f"(now {bundle.idle_timeout:g} s), or use `episode-broker cancel`."
    )


def _slow(bundle: pb.BundleStatus, status: pb.StatusResponse, evidence: Evidence) -> str:
    phases = ("queue", *_SLOW, "model")
    # An open episode's times can only grow, so they count where they already exceed those of the ended.
    seconds = {phase: max(evidence.ended.get(phase, 0), evidence.open.get(phase, 0)) for phase in phases}
    whole = sum(seconds.values())
    usage = bundle.usage

    def takes(phase: str, share: float, of: float = whole) -> bool:
        return seconds[phase] >= max(_NOTICEABLE, share * of)

    def cost(phase: str) -> str:
        return f"{duration(seconds[phase])} an episode, {percent(seconds[phase], whole)} of its time"

    for phase, (cause, fix) in _SLOW.items():
        if takes(phase, _SLOW_SHARE):
            return f"{cause}: {cost(phase)}. {fix}"
    if evidence.limit and (usage.oldest_wait >= _NOTICEABLE or takes("queue", _QUEUE_SHARE)):
        cause, fix = _limit(evidence.limit, bundle, status)
        if usage.oldest_wait >= _NOTICEABLE:
            effect = f"{usage.queued} queued, the oldest for {duration(usage.oldest_wait)}"
        else:
            effect = f"the queue took {cost('queue')}"
        line = f"{cause}: {effect}. {fix}"
        in_slot = whole - seconds["queue"]
        for phase, (name, _) in _SLOW.items():
            if takes(phase, _SLOW_SHARE, in_slot):
                verb = "takes" if phase == "scoring" else "take"
                line += f" {name} {verb} {percent(seconds[phase], in_slot)} of a slot's time."
        return line
    if takes("model", _MODEL_SHARE):
        return f"Slow model: {cost('model')}. The pool keeps up; add inference capacity or shorten the replies."
    return ""


def _limit(limit: Limit, bundle: pb.BundleStatus, status: pb.StatusResponse) -> tuple[str, str]:
    match limit:
        case Limit.CAPACITY:
            return "Too few slots", f"Raise --capacity (now {bundle.capacity})."
        case Limit.WORKER_SLOTS:
            return "Too few slots", f"The workers offer {bundle.capacity}: add workers, or raise their --capacity."
        case Limit.TOTAL_CAPACITY:
            return "Too few slots across bundles", f"Raise --total-capacity (now {status.total_capacity})."
        case Limit.JOB_CAP:
            job = max((job for job in bundle.jobs if job.cap), key=_queueing, default=None)
            which = f' of job "{excerpt(job.name)}" (now {job.cap})' if job else ""
            return "Too few slots for a job", f"Raise the cap{which} in the config's [jobs] table."
        case Limit.SOURCE:
            return "Too few slots at the source", "It says that it is full: raise the server's own limit on sessions."
        case Limit.MAX_DEPLOYS:
            return "Too few deploys at once", "Raise --max-deploys, add hosts, or use `episode-broker warm`."
        case Limit.NO_WORKER:
            return "No worker was ready", "Keep one running with --workers."


def _queueing(job: pb.JobStatus) -> tuple[int, float]:
    return job.usage.queued, job.usage.recent_seconds.get("queue", 0)
