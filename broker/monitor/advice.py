"""One line on why a bundle's rollouts wait, and what to change. Nothing is said unless the change would help.

The first rule that holds wins: episodes cannot start; trouble hides the bundle's real speed; idle episodes hold the
slots; deploys, tools or scoring take most of the time; episodes queue; the broker was paused; the model takes most of
the time.
"""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from broker.core.incidents import LATELY, IncidentKind
from broker.episodes import Health
from broker.monitor.trouble import TRY_THE_SOURCE, Condition, Facts, blockage, troubles_of
from broker.monitor.wording import ago, duration, excerpt, percent
from broker.pool.sizing import Bound
from broker.pool.state import SlotState
from broker.settings.options import BundleTable

NOTICEABLE = 0.5
"""Seconds of an episode below which nothing is called slow."""
_NOTICEABLE_AFTERWARDS = 2.0
"""The same, once the bundle has no episode left."""
# The share of an episode's time from which a phase is named, and of a bundle's slots from which idle episodes are.
_SLOW_SHARE = 0.5
_QUEUE_SHARE = 0.2
_MODEL_SHARE = 2 / 3
_IDLE_SHARE = 0.25
_WORK_SHARE = 1 / 3
"""Of a slot's time. With less of it in deploys, tools and scoring, more slots help even on a busy host."""
_TIMES_THE_USUAL_TURN = 5
_PATIENCE_WITH_A_PACE = 10.0
_PATIENCE_WITHOUT = 60.0
_BARE_TOML_KEY = re.compile(r"[A-Za-z0-9_-]+")
_IN_PLAY = (SlotState.STARTING, SlotState.ACTIVE, SlotState.SCORING)
_SLOW_MODEL = "Slow model"
_MORE_CPU = "Add cores, or run workers on other hosts."
_SLOW = {
    "deploy": ("Slow deploys", "Deploy ahead of each step with `episode-broker warm`, or make the start-up lighter."),
    "tools": ("Slow tools", "`episode-broker episodes ID` times each call. Add workers if each keeps a core busy."),
    "scoring": ("Slow scoring", "Speed up the verifier, or add workers if each keeps a core busy."),
}
_HOST_LACKS = {
    Bound.CAUTION: ("A small first wave", "Slots grow as episodes end and show what they take. --capacity skips that."),
    Bound.MEMORY: ("Short of memory", "Add memory or hosts. If more episodes would fit, say how many with --capacity."),
    Bound.CPU: ("Short of CPU", _MORE_CPU),
    Bound.WORKERS: ("Too few workers", "Each keeps a core busy. Raise --workers, or add cores."),
    Bound.DESCRIPTORS: ("Too few file descriptors", "Raise the workers' hard limit (`ulimit -Hn`), or --workers."),
}


class Limit(Enum):
    """What keeps a queued episode from a slot."""

    CAPACITY = auto()
    WORKER_SLOTS = auto()
    HOST = auto()
    TOTAL_CAPACITY = auto()
    JOB_CAP = auto()
    SOURCE = auto()
    MAX_DEPLOYS = auto()
    NO_WORKER = auto()


class Supply(Enum):
    """What keeps a bundle's workers from offering more slots."""

    CAPACITY = auto()
    HAND_STARTED = auto()
    MAX_WORKERS = auto()
    RAY_CLUSTER = auto()


class QueueCause(NamedTuple):
    """A limit, as it was when it held a queue back."""

    limit: Limit
    size: float = 0
    job: str = ""
    """Whose cap it was."""
    supply: Supply = Supply.CAPACITY
    offered: int = 0
    """Slots, by all the workers."""
    was_short_of_cpu: bool = False
    bound: Bound | None = None
    """What the host lacked."""


@dataclass(frozen=True)
class Evidence:
    """What the broker knows of a bundle beyond its status."""

    table: BundleTable
    own_settings: Collection[str] = ()
    """Those that its table in the config sets, on which a flag has no effect."""
    ended: Mapping[str, float] = field(default_factory=dict)
    """Mean seconds by phase of the episodes that have just ended, if any have."""
    open: Mapping[str, float] = field(default_factory=dict)
    """The same of open episodes so far, so that advice need not wait for one to end."""
    queue_cause: QueueCause | None = None
    """What has mostly held the queue back of late, and has not been raised since."""
    is_held_up: bool = False
    """A limit holds the queue back now. Episodes also wait for their callers, or for a failing task."""
    is_short_of_cpu: bool = False
    """Of its workers' host."""
    forsaken: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """By job, the seconds of silence of each episode that has been idle for longer than `forsaken_after`."""


def forsaken_after(ended: Mapping[str, float], long_turn: float) -> float:
    """Seconds of silence that a job's own pace does not explain. `long_turn` is infinite until it has had a turn."""
    usual = max(ended.get("model", 0), long_turn if math.isfinite(long_turn) else 0)
    return max(_PATIENCE_WITH_A_PACE if ended else _PATIENCE_WITHOUT, _TIMES_THE_USUAL_TURN * usual)


def most_on_ray(table: BundleTable) -> int:
    return table.max_workers or table.workers


def advise(facts: Facts, evidence: Evidence) -> str:
    if facts.status.draining or facts.bundle.retiring:
        return ""
    if facts.bundle.failing:
        cause = excerpt(facts.bundle.failing).removesuffix(".")
        return f"Episodes cannot start: {cause}. {TRY_THE_SOURCE}"
    if blocked := next(blockage(facts), None):
        return blocked.text
    conditions = {trouble.condition for trouble in troubles_of(facts)}
    if Condition.FAILING in conditions or facts.workers_that_are(Health.SILENT):
        return ""
    usage = facts.bundle.usage
    has_episodes = usage.queued or usage.lent or any(usage.slots.get(state) for state in _IN_PLAY)
    times = _Times(evidence, NOTICEABLE if has_episodes else _NOTICEABLE_AFTERWARDS)
    pause = _pause(facts)
    slow_phase = "" if pause else _slow_phase(facts, evidence, times)
    line = _idle(facts, evidence) or slow_phase or _queue(facts, evidence, times) or pause
    return line or ("" if Condition.TROUBLED in conditions else _slow_model(times))


def condition_of(facts: Facts) -> Condition:
    """Of a bundle that has its advice. A model that takes most of the time is how a well-sized pool looks."""
    conditions = [trouble.condition for trouble in troubles_of(facts)]
    conditions.append(condition_of_advice(advice_on_speed(facts)))
    return min(conditions, key=lambda condition: condition.rank)


def advice_on_speed(facts: Facts) -> str:
    """The bundle's advice, unless that only repeats its trouble."""
    return "" if next(blockage(facts), None) else facts.bundle.advice


def condition_of_advice(line: str) -> Condition:
    return Condition.SLOW if line and not line.startswith(_SLOW_MODEL) else Condition.HEALTHY


class _Times:
    """An episode's seconds by phase. An open one's can only grow, so they count where they exceed the ended ones'."""

    def __init__(self, evidence: Evidence, noticeable: float) -> None:
        self._noticeable = noticeable
        phases = ("queue", *_SLOW, "model")
        self.seconds = {phase: max(evidence.ended.get(phase, 0), evidence.open.get(phase, 0)) for phase in phases}
        self.whole = sum(self.seconds.values())
        self.in_slot = self.whole - self.seconds["queue"]
        self.at_work = self.in_slot - self.seconds["model"]

    def takes(self, phase: str, seconds: float) -> bool:
        return self.seconds[phase] >= max(self._noticeable, seconds)

    def cost(self, phase: str) -> str:
        return f"{duration(self.seconds[phase])} an episode, {percent(self.seconds[phase], self.whole)} of its time"


def _idle(facts: Facts, evidence: Evidence) -> str:
    forsaken = evidence.forsaken
    count = sum(map(len, forsaken.values()))
    if count < max(1, _IDLE_SHARE * facts.bundle.capacity):
        return ""
    job = max(forsaken, key=lambda name: len(forsaken[name]))
    return (
        f"Idle episodes: {count} of {facts.bundle.capacity} slots have had no request for far longer than their job's "
        f'turns, {len(forsaken[job])} of job "{excerpt(job)}" for up to {duration(max(forsaken[job]))}. '
        f"If their rollouts are gone, use `episode-broker cancel`, or lower "
        f"{_setting('idle_timeout', facts, evidence)} (now {evidence.table.idle_timeout:g} s)."
    )


def _pause(facts: Facts) -> str:
    """It counts in the time of whichever phase each episode was in."""
    for each in facts.status.incidents:
        if each.kind == IncidentKind.PAUSED and each.latest_ago < LATELY:
            return (
                f"The broker was paused, {ago(each.latest_ago)}. {excerpt(each.detail)} "
                "See whether it was stopped, or its host was swapping."
            )
    return ""


def _slow_phase(facts: Facts, evidence: Evidence, times: _Times) -> str:
    if facts.lately(IncidentKind.WORKER_SILENT, IncidentKind.WORKER_LOST):
        return ""  # its episodes' times hold the wait for that worker
    for phase, (cause, fix) in _SLOW.items():
        if times.takes(phase, _SLOW_SHARE * times.whole):
            on_a_busy_host = f"The workers' host is short of CPU. {_MORE_CPU}"
            return f"{cause}: {times.cost(phase)}. {on_a_busy_host if evidence.is_short_of_cpu else fix}"
    return ""


def _slow_model(times: _Times) -> str:
    if not times.takes("model", _MODEL_SHARE * times.whole):
        return ""
    return f"{_SLOW_MODEL}: {times.cost('model')}. The pool keeps up; add inference capacity or shorten the replies."


def _queue(facts: Facts, evidence: Evidence, times: _Times) -> str:
    usage = facts.bundle.usage
    cause = evidence.queue_cause
    if cause is None or (cause.limit is Limit.NO_WORKER and evidence.table.workers):
        return ""  # a worker is kept running, and had only to start
    if evidence.is_held_up and usage.oldest_wait >= NOTICEABLE:
        effect = f"{usage.queued} queued, the oldest for {duration(usage.oldest_wait)}"
    elif times.takes("queue", _QUEUE_SHARE * times.whole):
        effect = f"the queue took {times.cost('queue')}"
    else:
        return ""
    needs_cpu = cause.limit is not Limit.SOURCE and times.at_work > _WORK_SHARE * times.in_slot
    if cause.was_short_of_cpu and needs_cpu:
        return f"Short of CPU: {effect}. The workers' host has no core to spare for more slots. {_MORE_CPU}"
    heading, fix = _remedy(cause, facts, evidence)
    line = f"{heading}: {effect}. {fix}"
    for phase, (name, _) in _SLOW.items():
        if times.takes(phase, _SLOW_SHARE * times.in_slot):
            verb = "takes" if phase == "scoring" else "take"
            line += f" {name} {verb} {percent(times.seconds[phase], times.in_slot)} of a slot's time."
    return line


def _remedy(cause: QueueCause, facts: Facts, evidence: Evidence) -> tuple[str, str]:
    size = f"(now {cause.size:.0f})"
    match cause.limit:
        case Limit.CAPACITY:
            fix = f"Raise {_setting('capacity', facts, evidence)} {size}."
            if cause.supply in (Supply.HAND_STARTED, Supply.MAX_WORKERS) and cause.offered <= cause.size:
                fix += f" The workers offer no more either. {_more_slots(cause.supply, facts, evidence)}"
            return "Too few slots", fix
        case Limit.WORKER_SLOTS:
            return "Too few slots", f"The workers offer {cause.offered}. {_more_slots(cause.supply, facts, evidence)}"
        case Limit.HOST:
            assert cause.bound
            return _HOST_LACKS[cause.bound]
        case Limit.TOTAL_CAPACITY:
            return "Too few slots across bundles", f"Raise --total-capacity {size}."
        case Limit.JOB_CAP:
            fix = f'Raise the cap of job "{excerpt(cause.job)}" {size} in the config\'s [jobs] table.'
            return "Too few slots for a job", fix
        case Limit.SOURCE:
            return "Too few slots at the source", "It says that it is full: raise the server's own limit on sessions."
        case Limit.MAX_DEPLOYS:
            fix = f"Raise {_setting('max_deploys', facts, evidence)}, add hosts, or use `episode-broker warm`."
            return "Too few deploys at once", fix
        case Limit.NO_WORKER:
            return "No worker was ready", f"Keep one running with {_setting('workers', facts, evidence)}."


def _more_slots(supply: Supply, facts: Facts, evidence: Evidence) -> str:
    match supply:
        case Supply.CAPACITY:
            return f"Set {_setting('capacity', facts, evidence)} to more than that."
        case Supply.HAND_STARTED:
            return "Start more, or start them with a higher --slots."
        case Supply.MAX_WORKERS:
            return f"Raise {_setting('max_workers', facts, evidence)} (now {most_on_ray(evidence.table)})."
        case Supply.RAY_CLUSTER:
            return "If Ray cannot place more of them, add nodes to its cluster."


def _setting(name: str, facts: Facts, evidence: Evidence) -> str:
    """Where it takes effect: a bundle's own table wins over the flag."""
    key = name.replace("_", "-")
    if name not in evidence.own_settings:
        return f"--{key}"
    bundle = facts.bundle.name
    table = bundle if _BARE_TOML_KEY.fullmatch(bundle) else json.dumps(bundle, ensure_ascii=False)
    return f"{key} in the config's [bundles.{excerpt(table)}] table"
