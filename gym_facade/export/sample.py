"""Which tasks an export plays first. The same tasks give the same choice.

One task stands for all that name the same toolset. The others are grouped by split and number of turns. A group is
played whole, unless it is larger than `SAMPLE_SIZE`: then that many stand for it, provided that they agree.
"""

import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from broker.episodes import Task

MAX_TURNS = 32
"""How far an episode is followed when its source cannot say how many turns it has."""
SAMPLE_SIZE = 5000


@dataclass(frozen=True)
class Group:
    played: Sequence[Task]
    others: Sequence[Task] = ()
    is_named: bool = False
    """The source itself says that all have the same tools."""


def groups_of(tasks: Iterable[Task]) -> list[Group]:
    named: dict[str, list[Task]] = {}
    unnamed: dict[tuple[str, int], list[Task]] = {}
    for task in tasks:
        if task.toolset:
            named.setdefault(task.toolset, []).append(task)
        else:
            unnamed.setdefault((task.split, task.turns), []).append(task)
    return [*map(_by_its_longest, named.values()), *map(_by_a_sample, unnamed.values())]


def _by_its_longest(tasks: list[Task]) -> Group:
    longest, *others = sorted(tasks, key=lambda task: -(task.turns or MAX_TURNS))
    return Group([longest], others, is_named=True)


def _by_a_sample(tasks: list[Task]) -> Group:
    """One task from each equal stretch, so that no long run is missed, and at random, so that no period is."""
    if len(tasks) <= SAMPLE_SIZE:
        return Group(tasks)
    generator = random.Random(0)
    bounds = (len(tasks) * number // SAMPLE_SIZE for number in range(SAMPLE_SIZE + 1))
    places = {generator.randrange(start, stop) for start, stop in itertools.pairwise(bounds)}
    played = [tasks[place] for place in sorted(places)]
    others = [task for place, task in enumerate(tasks) if place not in places]
    return Group(played, others)
