"""Whether a caller's cookies follow its episode, or go back to an earlier state of it.

A cookie shows the number of the last call whose reply its caller has seen. A trainer that is restored from a checkpoint
has an older cookie, while the episode has played on:

    add(1), cookie 0 -> 1        checkpoint        add(5), cookie 1 -> 2        restored: add(3), cookie 1

The transcript adds up to 4, and the episode to 9. Its reward would be wrong, so it is masked.

A cookie is *behind* when a call made with it, or with a later one, has already run. That has two innocent causes. Some
callers keep only the seed's cookie, so nothing counts until a caller has returned a moved one. And calls made in
parallel share a cookie. So a call that is behind:

1. plays, if it came while another request was waiting;
2. is masked before it runs, if the caller has already returned a later cookie, or if the episode has been quiet for
   longer than parallel calls ever lie apart;
3. otherwise plays, and is judged at the verify, whose transcript must hold every call that ran.

A verify that is behind is judged by its transcript too.
"""

from broker.episodes import EpisodeFailed, Kind

PARALLEL_WINDOW = 10.0
"""Seconds. Parallel calls that share too few connections come one after another, each soon after the last reply."""


class Cookies:
    __slots__ = ("_calls", "_doubtful", "_has_gone_back", "_newest", "moves")

    def __init__(self) -> None:
        self.moves = False
        """The caller has returned a cookie other than the seed's."""
        self._calls = 0
        """Those that ran and had a cookie."""
        self._newest = -1
        """The latest cookie that any of them had."""
        self._has_gone_back = False
        self._doubtful = False

    @property
    def is_in_doubt(self) -> bool:
        return self.moves and self._doubtful

    def see(self, seen: int | None) -> None:
        if seen:
            self.moves = True

    def add_call(self, seen: int | None, *, parallel: bool, quiet_for: float) -> None:
        if seen is None:
            return
        if self._is_behind(seen) and not parallel:
            self._doubtful = True
            self._has_gone_back |= seen < self._newest or quiet_for > PARALLEL_WINDOW
        self._count(seen)

    def restore_call(self, seen: int | None) -> None:
        """Whether the call was made in parallel went with the broker's last run, so the transcript decides."""
        if seen is not None:
            self._doubtful |= self._is_behind(seen)
            self._count(seen)

    def check(self) -> None:
        if self.moves and self._has_gone_back:
            raise _stale("a call came with an older cookie")

    def check_transcript(self, seen: int | None, calls: int | None) -> None:
        self.check()
        if seen is None or calls is None:
            return
        if self.moves and (self._doubtful or self._is_behind(seen)) and calls < self._calls:
            raise _stale(f"a cookie went back, and the transcript holds {calls} of the {self._calls} calls that ran")

    def _is_behind(self, seen: int) -> bool:
        return seen <= self._newest

    def _count(self, seen: int) -> None:
        self.see(seen)
        self._calls += 1
        self._newest = max(self._newest, seen)


def _stale(evidence: str) -> EpisodeFailed:
    return EpisodeFailed(Kind.STALE_COOKIE, f"{evidence}, as when a trainer is restored. The episode had played on.")
