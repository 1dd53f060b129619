"""Whether the broker's host is short of CPU: the cores that it may use are all busy, or its cgroup is throttled."""

import contextlib
import math
import os
from collections import deque
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUP_STATS = (Path("/sys/fs/cgroup/cpu.stat"), Path("/sys/fs/cgroup/cpu/cpu.stat"))
"""Where a container finds its own, with cgroups of version 2 and of version 1."""
_INTERVAL = 1.0
_KEPT_READINGS = 6
_BUSY_SHARE = 0.9
_THROTTLED_SHARE = 0.5


class Reading(NamedTuple):
    """Totals that only grow."""

    busy_seconds: float
    seconds: float
    throttled_periods: int = 0
    periods: int = 0


class CpuWatch:
    def __init__(self) -> None:
        self._readings: deque[Reading] = deque(maxlen=_KEPT_READINGS)
        self._read_at = -math.inf

    def is_short(self, now: float) -> bool:
        """Over the last few seconds. Call it at least once a second."""
        if now - self._read_at >= _INTERVAL:
            self._read_at = now
            with contextlib.suppress(OSError):  # such as for want of a descriptor
                self._readings.append(_read())
        return bool(self._readings) and was_short(self._readings[0], self._readings[-1])


def was_short(earlier: Reading, later: Reading) -> bool:
    is_busy = later.busy_seconds - earlier.busy_seconds > _BUSY_SHARE * (later.seconds - earlier.seconds)
    throttled = later.throttled_periods - earlier.throttled_periods
    return is_busy or throttled > _THROTTLED_SHARE * (later.periods - earlier.periods)


def _read() -> Reading:
    cores = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    ours = [times for number, times in enumerate(cores) if number in allowed]
    seconds = sum(sum(times) for times in ours)
    idle = sum(times.idle + getattr(times, "iowait", 0) for times in ours)
    stats = _cgroup_stats()
    return Reading(seconds - idle, seconds, int(stats.get("nr_throttled", 0)), int(stats.get("nr_periods", 0)))


def _cgroup_stats() -> dict[str, str]:
    for path in _CGROUP_STATS:
        try:
            words = path.read_text().split()
        except OSError:
            continue
        return dict(zip(words[::2], words[1::2], strict=False))
    return {}
