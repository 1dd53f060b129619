"""Which lost episodes get another deployment.

A crash takes every episode on the worker with it, and any that was at work may be the cause. So an episode's last
attempt is made in isolation, one episode of the bundle at a time: if it is lost at work again, the fault is its own.
"""

from collections import defaultdict

from broker.episodes import EpisodeFailed, Failure, Kind
from broker.service.bundles import Served
from broker.service.plays import Play

_REPLAYS_PER_ATTEMPT = 10
"""Bounds an episode that kills its worker between calls, and so is never caught at work."""


class Rescue:
    def __init__(self) -> None:
        self._isolated: defaultdict[Served, dict[Play, None]] = defaultdict(dict)
        self._down_since: dict[Served, float] = {}

    def lost(self, play: Play, failure: Failure) -> None:
        """Raises `EpisodeFailed` unless the episode is to be replayed."""
        if not play.replay:
            raise EpisodeFailed(failure.kind, failure.reason)
        attempts, at_work = play.served.table.replay_attempts, play.busy or not play.ready
        if (at_work and self.is_isolated(play)) or play.replays >= attempts * _REPLAYS_PER_ATTEMPT:
            raise EpisodeFailed(Kind.LOST, f"{failure.reason} It was lost again on each of {play.replays} replays.")
        play.replays += 1
        play.suspicion += at_work
        if play.suspicion >= attempts:
            self._isolated[play.served][play] = None

    def is_isolated(self, play: Play) -> bool:
        return bool(play.suspicion) and play in self._isolated[play.served]

    def must_wait(self, play: Play) -> bool:
        return self.is_isolated(play) and next(iter(self._isolated[play.served])) is not play

    def clear(self, play: Play) -> Play | None:
        """The episode has got further, or ended. Returns the one whose turn in isolation it now is."""
        play.suspicion = 0
        isolated = self._isolated[play.served]
        isolated.pop(play, None)
        return next(iter(isolated), None)

    def waits_for_server(self, play: Play, now: float) -> bool:
        """Whether a deploy that found its server down should wait its turn."""
        return play.replay and now - self._down_since.setdefault(play.served, now) < play.served.table.replay_timeout

    def server_is_up(self, served: Served) -> None:
        self._down_since.pop(served, None)
