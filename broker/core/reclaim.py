"""Takes slots back from trainers that are not coming back for them, when others wait.

1. A job is *gone* once no client of it has been connected for `job-timeout`. Its queued episodes leave the line, and
   its slots go to whoever waits. After a restart, no job's queue is in line until a client of it has connected.
2. An episode is *forgotten* once it has been silent for `job-timeout`, and for four times as long as nine in ten of
   its job's latest turns. That is what a trainer leaves behind when it restarts under the same name. While others
   wait, such an episode leaves the line. It gives up a slot only if replay can rebuild it.

Neither is final. An episode that has left the line keeps its place, and is deployed when its caller returns. Only one
that has played, and cannot be replayed, is masked: by the first rule, and never by the second.
"""

import functools
import logging
from collections.abc import Callable

from broker.core.client_stream import ClientStream
from broker.core.loop import EffectLoop
from broker.episodes import Failure, Kind
from broker.play.play import Play
from broker.pool.queue import Job
from broker.pool.state import Bundle, PooledEpisode

_INTERVAL = 1.0
_TIMES_THE_USUAL_TURN = 4
_FORGOTTEN = Failure(Kind.EXPIRED, "it was silent for far longer than its job's usual turn, while others waited.")

log = logging.getLogger(__name__)


class Reclaimer:
    def __init__(self, loop: EffectLoop) -> None:
        self._loop = loop
        self._pool = loop.pool
        self._unchecked = 0.0
        self._away: dict[str, float] = {}
        """Seconds for which each job has had no client. Counted, so that our own pause is not held against one."""
        self._restored: dict[str, list[PooledEpisode]] = {}
        """The queue that the last run left, of each job that has had no client since."""

    def note_restart(self) -> None:
        for bundle in self._pool.bundles:
            for pooled in bundle.waiting.since:
                self._restored.setdefault(pooled.job, []).append(pooled)

    def note_client(self, stream: ClientStream) -> None:
        for job in stream.vouches_for(set(self._restored)):
            self._pool.resume(self._restored.pop(job), self._loop.now)

    def tick(self, elapsed: float, timeout: float) -> None:
        self._unchecked += elapsed
        if self._unchecked < _INTERVAL:
            return
        gone = self._count(self._unchecked, timeout)
        self._unchecked = 0.0
        is_wanted = functools.cache(self._pool.is_wanted)  # once a tick for each job, however many episodes it has
        for job in gone:
            self._restored.pop(job, None)
            for bundle in self._pool.bundles:
                self._empty_line(bundle, job)
        leaving: dict[PooledEpisode, Failure] = {}
        for bundle in self._pool.bundles:
            leaving |= dict.fromkeys(self._forgotten(bundle, timeout, is_wanted), _FORGOTTEN)
            leaving |= self._of_gone_jobs(bundle, gone, timeout, is_wanted)
        for pooled, failure in leaving.items():
            self._loop.tell(self._loop.episodes[pooled.id], Play.deserted, failure)

    def _count(self, elapsed: float, timeout: float) -> set[str]:
        """Returns the jobs that are gone."""
        jobs = {job for bundle in self._pool.bundles for job in bundle.accounts}
        away = self._loop.without_client(jobs)
        self._restored = {job: queue for job, queue in self._restored.items() if job in jobs}
        before = self._away
        self._away = {job: before.get(job, -elapsed) + elapsed for job in away}
        gone = {job for job, seconds in self._away.items() if seconds >= timeout}
        for job in gone:
            if before.get(job, 0) < timeout:
                log.warning(
                    "a job has had no client for %g s, so others may have its slots", timeout, extra={"job": job}
                )
        return gone

    def _empty_line(self, bundle: Bundle, job: str) -> None:
        account = bundle.accounts.get(job)
        if account and (account.in_line or bundle.retries.due):
            for pooled in bundle.waiting.since:
                if pooled.account is account and not self._has_caller(pooled):
                    self._pool.set_aside(pooled)

    def _of_gone_jobs(
        self, bundle: Bundle, gone: set[str], timeout: float, is_wanted: Callable[[Bundle, Job], bool]
    ) -> dict[PooledEpisode, Failure]:
        if gone.isdisjoint(bundle.accounts):
            return {}
        failure = Failure(Kind.EXPIRED, f"its job had no client for job-timeout ({timeout:g} s), while others waited.")
        placed = (slot.episode for slot in bundle.slots() if slot.episode and slot.episode.job in gone)
        return {each: failure for each in placed if is_wanted(bundle, each.account.job) and not self._has_caller(each)}

    def _forgotten(
        self, bundle: Bundle, timeout: float, is_wanted: Callable[[Bundle, Job], bool]
    ) -> list[PooledEpisode]:
        """Those that have a slot to give up. Those that have none are taken out of line."""
        patience = {
            account: max(timeout, _TIMES_THE_USUAL_TURN * account.job.long_turn)
            for account in bundle.accounts.values()
            if is_wanted(bundle, account.job)
        }
        placed = []
        for pooled, since in bundle.idle.since.items() if patience else ():
            silence = self._loop.now - since
            if silence < timeout:
                break
            if pooled.account not in patience or silence < patience[pooled.account] or self._has_caller(pooled):
                continue
            if not pooled.slot:
                self._pool.set_aside(pooled)
            elif self._loop.episodes[pooled.id].play.replay:
                placed.append(pooled)
        return placed

    def _has_caller(self, pooled: PooledEpisode) -> bool:
        return bool(self._loop.episodes[pooled.id].play.requests())
