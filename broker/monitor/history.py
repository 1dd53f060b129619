"""The last quarter of an hour of each bundle, as the page's charts need it, in bounded memory."""

from collections import deque
from typing import NamedTuple

from broker.monitor.view import PHASES, STATES, masked_in
from broker.wire import broker_pb2 as pb

INTERVAL = 2.0
_KEPT = 450
_SMOOTHED = 5
"""Samples over which a rate is taken, since episodes end in bursts."""


class _Sample(NamedTuple):
    at: float
    scored: int
    masked: int
    figures: dict[str, float]


class History:
    def __init__(self) -> None:
        self._samples: dict[str, deque[_Sample]] = {}

    def add(self, status: pb.StatusResponse, now: float) -> None:
        self._samples = {b.name: self._samples.get(b.name) or deque(maxlen=_KEPT) for b in status.bundles}
        for bundle in status.bundles:
            usage = bundle.usage
            samples = self._samples[bundle.name]
            sample = _Sample(now, usage.scored, masked_in(usage), {"capacity": bundle.capacity, "queued": usage.queued})
            earlier = samples[-min(_SMOOTHED, len(samples))] if samples else sample
            minutes = (now - earlier.at) / 60 or 1
            sample.figures.update(
                {f"slots.{state}": usage.slots.get(state, 0) for state in STATES},
                scored=round(max(0, sample.scored - earlier.scored) / minutes, 1),
                masked=round(max(0, sample.masked - earlier.masked) / minutes, 1),
                **{f"time.{phase}": round(usage.recent_seconds.get(phase, 0), 4) for phase in PHASES},
            )
            samples.append(sample)

    def series(self, bundle: str) -> dict[str, list[float]]:
        """Each figure from oldest to newest. `at` is seconds before the newest sample, so 0 or less."""
        samples = self._samples[bundle]
        figures = {name: [sample.figures[name] for sample in samples] for name in samples[-1].figures}
        return figures | {"at": [round(sample.at - samples[-1].at, 1) for sample in samples]}
