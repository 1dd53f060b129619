"""When a worker is worn out: it holds threads or memory that only the end of its process can release."""

import threading
import time

import psutil

from broker.episodes import MIB
from broker.host.memory import allowance
from broker.workers.process.loop import WorkerLoop

STUCK_AFTER = 5.0
"""Seconds for which a thread may work on after its caller was cancelled."""
MAX_STUCK = 4
LONGEST_STUCK = 60.0
MAX_STRAY_THREADS = 256
THREADS_PER_EPISODE = 4
"""Threads that the source may start for each open episode before any counts as stray."""
MEMORY_SHARE = 0.25


class LeakWatch:
    """Make it once the source is open. What the worker holds by then, its successor would hold too."""

    def __init__(self, loop: WorkerLoop, max_memory_growth: int | None) -> None:
        self._loop = loop
        self._process = psutil.Process()
        self._max_growth = max_memory_growth * MIB if max_memory_growth else int(MEMORY_SHARE * allowance().limit)
        self._has_given_limit = bool(max_memory_growth)
        self._memory_at_first = self._process.memory_info().rss
        self._threads_at_first = self._count_own_threads()

    def cause(self, episodes: int, *, follows_host: bool = False) -> str:
        """Why the worker is worn out, or "" if it is not.

        Slots that follow the host may fill its memory with episodes. A leak then shows as they dwindle to one.
        """
        may_grow = follows_host and episodes > 1 and not self._has_given_limit
        return self._stuck_threads() or self._stray_threads(episodes) or self._grown_memory(may_grow=may_grow)

    def _stuck_threads(self) -> str:
        now = time.monotonic()
        stuck = [work for work in self._loop.abandoned.copy().values() if now - work.since > STUCK_AFTER]
        if any(work.is_in_own_pool for work in stuck):
            return "work is stuck in an executor of the source's own"
        if len(stuck) >= MAX_STUCK:
            return f"{len(stuck)} threads are stuck"
        if any(now - work.since > LONGEST_STUCK for work in stuck):
            return f"a thread has been stuck for {LONGEST_STUCK:g} s"
        return ""

    def _stray_threads(self, episodes: int) -> str:
        started = self._count_own_threads() - self._threads_at_first
        if started - THREADS_PER_EPISODE * episodes > MAX_STRAY_THREADS:
            return f"{started} threads that the source started have not ended"
        return ""

    def _grown_memory(self, *, may_grow: bool) -> str:
        try:
            growth = self._process.memory_info().rss - self._memory_at_first
        except OSError as error:  # as when leaks have used up its descriptors
            return f"it cannot read its own memory use ({error.strerror})"
        if growth > self._max_growth and not may_grow:
            return f"its memory has grown by {growth // MIB} MiB, past max-memory-growth ({self._max_growth // MIB})"
        return ""

    def _count_own_threads(self) -> int:
        return threading.active_count() - self._loop.thread_count
