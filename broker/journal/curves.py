"""How each job's reward has moved, over all that the journal has of it.

A curve runs along the job's scored rollouts and not along the clock, so that pauses and restarts leave no gaps, and
each point stands for as many rollouts as the next.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

from broker.journal.index import SCORED, Index, Subject
from broker.rewards import mean_of

_MOST_POINTS = 100
_FEWEST_TO_A_POINT = 8


@dataclass(frozen=True)
class Stretch:
    """The rollouts between two reloads."""

    version: str
    start: int
    """How many of the job's came before."""
    scored: int
    mean: float
    points: dict[str, list[tuple[float, float]]]
    """For each split, since a job's validation is no part of its training: places among the rollouts, and means."""


@dataclass(frozen=True)
class Curve:
    job: str
    first_at: float
    last_at: float
    scored: int
    stretches: list[Stretch]


def curves_of(index: Index, bundle: str, most: int) -> list[Curve]:
    """Those of the jobs that have played last, the latest first."""
    subjects = list(index.subjects)
    jobs = [subject.job for subject in subjects]
    states, numbers = index.states, index.subject_numbers
    by_job: dict[str, list[int]] = defaultdict(list)
    for row in index.rows(lambda subject: subject.is_rollout and subject.bundle == bundle):
        if states[row] == SCORED:
            by_job[jobs[numbers[row]]].append(row)
    latest = sorted(by_job, key=lambda job: -by_job[job][-1])[:most]
    return [_curve(index, subjects, job, by_job[job]) for job in latest]


def _curve(index: Index, subjects: list[Subject], job: str, rows: list[int]) -> Curve:
    width = max(_FEWEST_TO_A_POINT, len(rows) / _MOST_POINTS)
    played = [subjects[index.subject_numbers[row]] for row in rows]
    rewards = [index.rewards[row] for row in rows]
    splits = [subject.split for subject in played]
    stretches = []
    start = 0
    for version, run in itertools.groupby([subject.version for subject in played]):
        stop = start + len(list(run))
        points = _points(splits, rewards, range(start, stop), width)
        stretches.append(Stretch(version, start, stop - start, mean_of(rewards[start:stop]), points))
        start = stop
    return Curve(job, index.times[rows[0]], index.times[rows[-1]], len(rows), stretches)


def _points(
    splits: list[str], rewards: list[float], places: range, width: float
) -> dict[str, list[tuple[float, float]]]:
    count = max(1, math.floor(len(places) / width))
    edges = [places.start + len(places) * number // count for number in range(count + 1)]
    points: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for start, stop in itertools.pairwise(edges):
        by_split: dict[str, list[float]] = defaultdict(list)
        for split, reward in zip(splits[start:stop], rewards[start:stop], strict=True):
            by_split[split].append(reward)
        for split, found in by_split.items():
            points[split].append(((start + stop) / 2, mean_of(found)))
    return dict(points)
