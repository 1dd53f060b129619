"""What has become of a bundle's episodes, in all and by job, in bounded memory."""

from collections import OrderedDict
from dataclasses import dataclass, field
from enum import IntEnum

from broker.wire import broker_pb2 as pb

MAX_JOBS = 64
_MAX_KINDS = 32
_RECENT_EPISODES = 50


class Phase(IntEnum):
    """Where an episode's time goes."""

    QUEUE = 0
    DEPLOY = 1
    TOOLS = 2
    SCORING = 3
    MODEL = 4


def no_time() -> list[float]:
    return [0.0] * len(Phase)


@dataclass(slots=True)
class Tally:
    ended: int = 0
    scored: int = 0
    reward: float = 0.0
    calls: int = 0
    replays: int = 0
    masked: dict[str, tuple[int, str]] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=no_time)
    recent: list[float] = field(default_factory=no_time)

    def add(self, verdict: pb.Verdict, spent: list[float], calls: int, replays: int) -> None:
        self.ended += 1
        self.calls += calls
        self.replays += replays
        if verdict.HasField("failure"):
            kind = verdict.failure.kind
            kind = kind if kind in self.masked or len(self.masked) < _MAX_KINDS else "other"
            self.masked[kind] = self.masked.get(kind, (0, ""))[0] + 1, verdict.failure.reason
        else:
            self.scored += 1
            self.reward += (verdict.reward - self.reward) / self.scored
        window = min(self.ended, _RECENT_EPISODES)
        for phase, seconds in enumerate(spent):
            self.seconds[phase] += seconds
            self.recent[phase] += (seconds - self.recent[phase]) / window

    def usage(self) -> pb.Usage:
        names = [phase.name.lower() for phase in Phase]
        return pb.Usage(
            scored=self.scored % 2**32,
            mean_reward=self.reward,
            masked=[pb.Masked(kind=kind, count=n, latest_reason=why) for kind, (n, why) in sorted(self.masked.items())],
            seconds=dict(zip(names, self.seconds, strict=True)),
            recent_seconds=dict(zip(names, self.recent, strict=True)),
            calls=self.calls % 2**32,
            replays=self.replays,
        )


class Ledger:
    def __init__(self) -> None:
        self.total = Tally()
        self.jobs: OrderedDict[str, Tally] = OrderedDict()

    def add(self, job: str, verdict: pb.Verdict, spent: list[float], calls: int = 0, replays: int = 0) -> None:
        if job not in self.jobs:
            self.jobs[job] = Tally()
            if len(self.jobs) > MAX_JOBS:
                self.jobs.popitem(last=False)
        self.jobs.move_to_end(job)
        for tally in (self.total, self.jobs[job]):
            tally.add(verdict, spent, calls, replays)
