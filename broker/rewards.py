"""What a task's rewards come to, whether they are the journal's or a rollouts file's.

GRPO learns from the differences between the rewards of one task's rollouts. A reload may change how the task is scored,
so only the rewards of one version are compared with each other.
"""

import math
from collections.abc import Collection, Sequence
from itertools import repeat
from operator import truediv

_RELATIVE_ROUNDING = 1e-9
_ABSOLUTE_ROUNDING = 1e-12


def are_same(one: float, other: float) -> bool:
    """As 0.1 + 0.2 and 0.3 are."""
    return math.isclose(one, other, rel_tol=_RELATIVE_ROUNDING, abs_tol=_ABSOLUTE_ROUNDING)


def mean_of(rewards: Sequence[float]) -> float:
    """Each is divided first, so that no finite rewards overflow."""
    return min(max(rewards), max(min(rewards), sum(map(truediv, rewards, repeat(len(rewards))))))


def spread_of(by_version: Collection[Sequence[float]]) -> float:
    """The standard deviation from each version's own mean. It is 0 if no version's rewards differ."""
    count = sum(map(len, by_version))
    differing = [rewards for rewards in by_version if not are_same(min(rewards), max(rewards))]
    distance = math.hypot(*(math.dist(rewards, [mean_of(rewards)] * len(rewards)) for rewards in differing))
    # The bound holds for any rewards, and is used where their squares overflow.
    bound = max((max(rewards) / 2 - min(rewards) / 2 for rewards in differing), default=0)
    return min(bound, distance / math.sqrt(count))
