"""Which try at a rollout is the latest, for trainers that retry a group without ending its episodes."""

from collections import OrderedDict

from broker.episodes import Attempt
from broker.pool.state import PooledEpisode

MAX_REMEMBERED = 1 << 16
"""Retried rollouts. A seed that is later than this many retries plays, and expires like any that is abandoned."""

_Rollout = tuple[str, str, int]
"""A job, a group and a sibling."""


class Attempts:
    def __init__(self) -> None:
        self._open: dict[_Rollout, dict[PooledEpisode, int]] = {}
        """A resent seed opens a second episode of the same attempt, so a rollout may have several."""
        self._latest: OrderedDict[_Rollout, int] = OrderedDict()

    def is_late(self, job: str, attempt: Attempt) -> bool:
        return attempt.number < self._latest.get(_rollout(job, attempt), 0)

    def add(self, episode: PooledEpisode, attempt: Attempt) -> list[PooledEpisode]:
        """Returns the open episodes of earlier attempts, oldest first."""
        rollout = _rollout(episode.job, attempt)
        if attempt.number > self._latest.get(rollout, 0):
            self._latest[rollout] = attempt.number
            self._latest.move_to_end(rollout)
            if len(self._latest) > MAX_REMEMBERED:
                self._latest.popitem(last=False)
        numbers = self._open.setdefault(rollout, {})
        numbers[episode] = attempt.number
        return [other for other, number in numbers.items() if number < attempt.number]

    def discard(self, episode: PooledEpisode, attempt: Attempt) -> None:
        rollout = _rollout(episode.job, attempt)
        numbers = self._open[rollout]
        del numbers[episode]
        if not numbers:
            del self._open[rollout]


def _rollout(job: str, attempt: Attempt) -> _Rollout:
    return job, attempt.group, attempt.sibling
