"""What has become of a bundle's episodes, in all and by job, in bounded memory."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from broker.core.holdups import Holdups
from broker.core.recent_masks import RecentMasks
from broker.episodes import MAX_NAME_LENGTH, Kind
from broker.monitor.trouble import LATELY
from broker.play.phases import by_phase, no_time
from broker.play.play import Play
from broker.wire import broker_pb2 as pb

MAX_JOBS = 64
_OUR_KINDS = frozenset(Kind)
_MAX_OTHER_KINDS = 16
_RECENT_EPISODES = 50


class _Masks(NamedTuple):
    """Those of one kind, and the latest of them."""

    total: int
    reason: str
    episode: str
    at: float


@dataclass(slots=True)
class Tally:
    scored: int = 0
    reward: float = 0.0
    calls: int = 0
    replays: int = 0
    masked: dict[str, _Masks] = field(default_factory=dict)
    """By kind."""
    recent_masks: RecentMasks = field(default_factory=RecentMasks)
    seconds: list[float] = field(default_factory=no_time)
    recent: list[float] = field(default_factory=no_time)
    timed: int = 0
    timed_at: float = 0.0

    def add(self, episode: str, verdict: pb.Verdict, spent: list[float], calls: int, replays: int, now: float) -> None:
        self.calls += calls
        self.replays += replays
        if verdict.HasField("failure"):
            self._add_mask(episode, verdict.failure, now)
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

    def _add_mask(self, episode: str, failure: pb.Failure, now: float) -> None:
        kind = self._bounded(failure.kind[:MAX_NAME_LENGTH])
        earlier = self.masked[kind].total if kind in self.masked else 0
        self.masked[kind] = _Masks(earlier + 1, failure.reason, episode, now)
        if kind != Kind.CLOSED:  # somebody asked for that, so it is no trouble
            self.recent_masks.add(self.scored, now)

    def _bounded(self, kind: str) -> str:
        known = kind in _OUR_KINDS or kind in self.masked
        return kind if known or len(self.masked.keys() - _OUR_KINDS) < _MAX_OTHER_KINDS else "other"

    def lately(self, now: float) -> dict[str, float]:
        """Mean seconds by phase, or nothing if no episode has ended for a while."""
        return by_phase(self.recent) if self.timed and now - self.timed_at < LATELY else {}

    def usage(self, now: float) -> pb.Usage:
        masked = [
            pb.Masked(
                kind=kind,
                count=masks.total,
                latest_reason=masks.reason,
                latest_episode=masks.episode,
                latest_ago=now - masks.at,
            )
            for kind, masks in sorted(self.masked.items())
        ]
        return pb.Usage(
            scored=self.scored % 2**32,
            mean_reward=self.reward,
            masked=masked,
            last_episodes=self.recent_masks.of_last_episodes(self.scored),
            last_minutes=self.recent_masks.of_last_minutes(self.scored, now),
            seconds=by_phase(self.seconds),
            recent_seconds=by_phase(self.recent),
            calls=self.calls % 2**32,
            replays=self.replays,
        )


class Results:
    def __init__(self) -> None:
        self.total = Tally()
        self.jobs: OrderedDict[str, Tally] = OrderedDict()
        self.holdups = Holdups()

    def of_job(self, job: str) -> Tally:
        return self.jobs.get(job) or Tally()

    def add(self, episode: str, job: str, verdict: pb.Verdict, now: float, play: Play | None = None) -> None:
        """There is no play for an episode that was masked at its seed, or by a restart."""
        spent = play.stopwatch.read(now) if play else no_time()
        calls = len(play.calls.records) if play else 0
        replays = play.replays if play else 0
        if job not in self.jobs:
            self.jobs[job] = Tally()
            if len(self.jobs) > MAX_JOBS:
                self.jobs.popitem(last=False)
        self.jobs.move_to_end(job)
        for tally in (self.total, self.jobs[job]):
            tally.add(episode, verdict, spent, calls, replays, now)
