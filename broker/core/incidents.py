"""The latest things that happened to the broker, in bounded memory.

One fault loses many workers and replays thousands of episodes, so a quick run of those is one incident with a count.
"""

from collections import deque
from dataclasses import dataclass
from enum import StrEnum, auto

from broker.episodes import MAX_REASON_LENGTH
from broker.parsing.values import valid
from broker.wire import broker_pb2 as pb

LATELY = 300.0
"""Seconds for which what has happened still counts."""
KEPT_OF_A_KIND = 20
"""By kind, so that replays do not crowd out the restart or the reload that explains them."""
_LONGEST_GAP = 10.0
"""Seconds within a run."""


class IncidentKind(StrEnum):
    STARTED = auto()
    PAUSED = auto()
    RELOADED = auto()
    RELOAD_REFUSED = auto()
    WORKER_SILENT = auto()
    WORKER_LOST = auto()
    REPLAYED = auto()


@dataclass(slots=True)
class _Run:
    bundle: str
    first_at: float
    latest_at: float = 0.0
    count: int = 0
    detail: str = ""
    episode: str = ""


class Incidents:
    def __init__(self) -> None:
        self._runs = {kind: deque[_Run](maxlen=KEPT_OF_A_KIND) for kind in IncidentKind}

    def note(self, kind: IncidentKind, now: float, *, bundle: str = "", detail: str = "", episode: str = "") -> None:
        """Only what happens to a bundle comes in runs: each reload has its own story."""
        runs = self._runs[kind]
        run = next((each for each in reversed(runs) if each.bundle == bundle), None) if bundle else None
        if run is None or now - run.latest_at > _LONGEST_GAP:
            run = _Run(bundle, first_at=now)
            runs.append(run)
        run.latest_at = now
        run.count += 1
        run.detail = detail[:MAX_REASON_LENGTH]
        run.episode = episode

    def newest_first(self, now: float) -> list[pb.Incident]:
        incidents = [
            pb.Incident(
                kind=kind,
                bundle=run.bundle,
                count=run.count,
                first_ago=now - run.first_at,
                latest_ago=now - run.latest_at,
                detail=valid(run.detail),
                episode=run.episode,
            )
            for kind, runs in self._runs.items()
            for run in runs
        ]
        return sorted(incidents, key=lambda incident: incident.latest_ago)
