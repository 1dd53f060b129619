"""Whether an episode is the cause of its own losses.

A crash takes every episode on the worker with it, and any that was at work may be the cause. So a loss at work on
something new is a *strike*, and strikes put an episode in quarantine, where a crash costs only other suspects. Each
crash there shrinks its company. It is guilty only when it has been lost alone, and is acquitted when it gets further.

An episode may also kill its worker between calls, and never be caught at work. So one that has been lost very often
stays in quarantine for good, and is guilty in the end if it goes on being lost alone.
"""

_STRIKES_IN_A_CROWD = 2
"""After one, most episodes are the victims of a worker that was simply killed."""
_SHRINK = 4
_LOSSES_TO_STAY = 5
_LOSSES_TO_END = 10
"""Both are for each of `replay_attempts`."""


class CrashBlame:
    __slots__ = ("_stays", "_strikes", "company")

    def __init__(self) -> None:
        self.company = 0
        """While it is in quarantine, the most suspects that may be deployed with it, itself included."""
        self._strikes = 0
        self._stays = False

    def lost(self, *, at_work: bool, crowd: int, replays: int, attempts: int) -> bool:
        """`crowd` episodes were lost together, and this one has had `replays` so far. Returns whether it is guilty."""
        self._strikes += at_work
        is_out = (at_work and self._strikes > attempts) or replays >= attempts * _LOSSES_TO_END
        if is_out and self.company and crowd == 1:
            return True
        self._stays |= replays >= attempts * _LOSSES_TO_STAY
        is_suspect = self._strikes >= attempts or (self._strikes >= _STRIKES_IN_A_CROWD and crowd > 1)
        if is_suspect or self._stays or self.company:
            self.company = max(1, min(self.company or crowd, crowd) // _SHRINK)
        return False

    def got_further(self) -> bool:
        """Returns whether that ends its quarantine."""
        self._strikes = 0
        is_acquitted = bool(self.company) and not self._stays
        if is_acquitted:
            self.company = 0
        return is_acquitted
