"""What has become of a bundle's episodes, in all and by job, in bounded memory."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from broker.core.incidents import LATELY
from broker.episodes import MAX_NAME_LENGTH, Kind, running_mean
from broker.play.phases import by_phase, no_time
from broker.play.play import Play
from broker.rewards import mean_of
from broker.wire import broker_pb2 as pb

MAX_JOBS = 64
OTHER_KINDS = "other"
_OUR_KINDS = frozenset(Kind)
_MAX_OTHER_KINDS = 16
_RECENT_EPISODES = 50
_LAST_EPISODES = 100
_FEWEST_RECENT_REWARDS = 20
_MOST_RECENT_REWARDS = 1000
_SAMPLE_INTERVAL = 5.0


class _Sample(NamedTuple):
    """The totals just before a mask."""

    at: float
    ended: int
    masked: int


class RecentMasks:
    """The rate of masks of late. Each method is told how many episodes have been scored so far.

    There are two rates, since either alone misleads. That of the last 100 episodes shows a fault as soon as it begins,
    but a busy broker plays 100 in a moment. That of the last five minutes still shows a fault that has just passed.
    """

    def __init__(self) -> None:
        self._masked = 0
        self._places: deque[int] = deque(maxlen=_LAST_EPISODES)
        """How many episodes had ended before each of the last masks."""
        self._samples: deque[_Sample] = deque(maxlen=int(LATELY / _SAMPLE_INTERVAL) + 1)

    def add(self, scored: int, now: float) -> None:
        ended = scored + self._masked
        if not self._samples or now - self._samples[-1].at >= _SAMPLE_INTERVAL:
            self._samples.append(_Sample(now, ended, self._masked))
        self._places.append(ended)
        self._masked += 1

    def of_last_episodes(self, scored: int) -> pb.MaskRate:
        ended = scored + self._masked
        masked = sum(place >= ended - _LAST_EPISODES for place in self._places)
        return pb.MaskRate(ended=min(ended, _LAST_EPISODES), masked=masked)

    def of_last_minutes(self, scored: int, now: float) -> pb.MaskRate | None:
        first = next((sample for sample in self._samples if now - sample.at < LATELY), None)
        if first is None:
            return None
        ended = scored + self._masked - first.ended
        return pb.MaskRate(ended=ended, masked=self._masked - first.masked, first_ago=now - first.at)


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
    latest_rewards: deque[float] = field(default_factory=lambda: deque(maxlen=_MOST_RECENT_REWARDS))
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
            self.reward = running_mean(self.reward, verdict.reward, self.scored)
            self.latest_rewards.append(verdict.reward)
        for phase, seconds in enumerate(spent):
            self.seconds[phase] += seconds
        # A row that was refused took no time, and an expired episode's wait was not the model's.
        if any(spent) and verdict.failure.kind != Kind.EXPIRED:
            self.timed = min(self.timed + 1, _RECENT_EPISODES)
            self.timed_at = now
            for phase, seconds in enumerate(spent):
                self.recent[phase] = running_mean(self.recent[phase], seconds, self.timed)

    def _add_mask(self, episode: str, failure: pb.Failure, now: float) -> None:
        kind = self._bounded(failure.kind[:MAX_NAME_LENGTH])
        earlier = self.masked[kind].total if kind in self.masked else 0
        self.masked[kind] = _Masks(earlier + 1, failure.reason, episode, now)
        if kind != Kind.CLOSED:  # somebody asked for that, so it is no trouble
            self.recent_masks.add(self.scored, now)

    def _bounded(self, kind: str) -> str:
        known = kind in _OUR_KINDS or kind in self.masked
        return kind if known or len(self.masked.keys() - _OUR_KINDS) < _MAX_OTHER_KINDS else OTHER_KINDS

    def lately(self, now: float) -> dict[str, float]:
        """Mean seconds by phase, or nothing if no episode has ended for a while."""
        return by_phase(self.recent) if self.timed and now - self.timed_at < LATELY else {}

    def _recent_reward(self) -> float:
        """That of the latest tenth, so that it shows a short run's rise and is steady in a long one."""
        count = max(_FEWEST_RECENT_REWARDS, self.scored // 10)
        return mean_of(list(self.latest_rewards)[-count:]) if self.scored else 0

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
            recent_reward=self._recent_reward(),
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
