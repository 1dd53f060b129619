"""What has become of a bundle's episodes, in all and by job, in bounded memory."""

from collections import OrderedDict
from dataclasses import dataclass, field

from broker.episodes import MAX_NAME_LENGTH, Kind
from broker.monitor.advice import Limit
from broker.play.phases import by_phase, no_time
from broker.play.play import Play
from broker.wire import broker_pb2 as pb

MAX_JOBS = 64
_OUR_KINDS = frozenset(Kind)
_MAX_OTHER_KINDS = 16
_RECENT_EPISODES = 50
_RECENT_SECONDS = 300.0
_RECENT_QUEUEING = 10.0
"""Seconds with a queue over which its causes are weighed."""


@dataclass(slots=True)
class Tally:
    scored: int = 0
    reward: float = 0.0
    calls: int = 0
    replays: int = 0
    masked: dict[str, tuple[int, str]] = field(default_factory=dict)
    """How many, and the latest reason, by kind."""
    seconds: list[float] = field(default_factory=no_time)
    recent: list[float] = field(default_factory=no_time)
    timed: int = 0
    timed_at: float = 0.0

    def add(self, verdict: pb.Verdict, spent: list[float], calls: int, replays: int, now: float) -> None:
        self.calls += calls
        self.replays += replays
        if verdict.HasField("failure"):
            kind = self._bounded(verdict.failure.kind[:MAX_NAME_LENGTH])
            count, _ = self.masked.get(kind, (0, ""))
            self.masked[kind] = count + 1, verdict.failure.reason
        else:
            self.scored += 1
            self.reward += verdict.reward / self.scored - self.reward / self.scored  # which cannot overflow
        for phase, seconds in enumerate(spent):
            self.seconds[phase] += seconds
        # A row that was refused took no time, and an expired episode's wait was not the model's.
        if any(spent) and verdict.failure.kind != Kind.EXPIRED:
            self.timed = min(self.timed + 1, _RECENT_EPISODES)
            self.timed_at = now
            for phase, seconds in enumerate(spent):
                self.recent[phase] += (seconds - self.recent[phase]) / self.timed

    def _bounded(self, kind: str) -> str:
        known = kind in _OUR_KINDS or kind in self.masked
        return kind if known or len(self.masked.keys() - _OUR_KINDS) < _MAX_OTHER_KINDS else "other"

    def lately(self, now: float) -> dict[str, float]:
        """Mean seconds by phase, or nothing if no episode has ended for a while."""
        return by_phase(self.recent) if self.timed and now - self.timed_at < _RECENT_SECONDS else {}

    def usage(self) -> pb.Usage:
        return pb.Usage(
            scored=self.scored % 2**32,
            mean_reward=self.reward,
            masked=[pb.Masked(kind=kind, count=n, latest_reason=why) for kind, (n, why) in sorted(self.masked.items())],
            seconds=by_phase(self.seconds),
            recent_seconds=by_phase(self.recent),
            calls=self.calls % 2**32,
            replays=self.replays,
        )


class Results:
    def __init__(self) -> None:
        self.total = Tally()
        self.jobs: OrderedDict[str, Tally] = OrderedDict()
        self._limits: dict[Limit, float] = {}

    @property
    def limit(self) -> Limit | None:
        """What has mostly held the queue back of late. It outlasts the queue, so a finished step can be explained."""
        return max(self._limits, key=self._limits.__getitem__, default=None)

    def note_limit(self, limit: Limit, elapsed: float) -> None:
        for earlier in self._limits:
            self._limits[earlier] /= 1 + elapsed / _RECENT_QUEUEING
        self._limits[limit] = self._limits.get(limit, 0) + elapsed

    def add(self, job: str, verdict: pb.Verdict, now: float, play: Play | None = None) -> None:
        """There is no play for a seed that was masked at once."""
        spent = play.stopwatch.read(now) if play else no_time()
        calls = len(play.calls.records) if play else 0
        replays = play.replays if play else 0
        if job not in self.jobs:
            self.jobs[job] = Tally()
            if len(self.jobs) > MAX_JOBS:
                self.jobs.popitem(last=False)
        self.jobs.move_to_end(job)
        for tally in (self.total, self.jobs[job]):
            tally.add(verdict, spent, calls, replays, now)
