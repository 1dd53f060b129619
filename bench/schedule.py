"""A training step's work, its ideal schedule, and how busy the environment found its slots."""

import heapq
import random
from typing import NamedTuple

from bench.servers.tally import deploy_seconds


class Plan(NamedTuple):
    task: int
    turns: list[float]
    """Seconds that the model thinks before each call, and last before its reply."""


def training_step(tasks: int, generations: int, turns: int, median_turn: float) -> list[Plan]:
    """Every task several times, shuffled, with a long tail of slow turns. The same on every run."""
    chance = random.Random(0)
    order = chance.sample(list(range(tasks)) * generations, tasks * generations)
    return [Plan(task, [median_turn * chance.lognormvariate(0, 0.6) for _ in range(turns)]) for task in order]


def ideal_seconds(plans: list[Plan], slots: int) -> float:
    """First come, first served, with no overhead, and the model's first turn overlapping the wait and the deploy."""
    free = [0.0] * slots
    for task, (first, *rest) in plans:
        heapq.heapreplace(free, max(free[0] + deploy_seconds("slow", task), first) + sum(rest))
    return max(free)


def slot_use(spans: list[tuple[float, float]], slots: int) -> float:
    """The share of slot time in use while a queue existed: from the start that filled the pool to the last start."""
    starts = sorted(start for start, _ in spans)
    full, drained = starts[slots - 1], starts[-1]
    return sum(max(0, min(end, drained) - max(start, full)) for start, end in spans) / (slots * (drained - full))
