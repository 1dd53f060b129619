"""The CPU that this process may use, and how much of it is busy: its cores, and its cgroups' quotas."""

import contextlib
import math
import os
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from broker.host import cgroups

SATURATED = 90
"""The busy percent from which work waits for a core."""
_INTERVAL = 1.0
_KEPT_READINGS = 6


class Seconds(NamedTuple):
    """Totals that only grow."""

    busy: float
    allowed: float


Reading = dict[Path | None, Seconds]
"""For each cgroup with a quota, and under None for the cores."""


class CpuWatch:
    def __init__(self) -> None:
        self._readings: deque[Reading] = deque(maxlen=_KEPT_READINGS)
        self._read_at = -math.inf

    def is_short(self, now: float) -> bool:
        """Over the last few seconds. Call it at least once a second."""
        if now - self._read_at >= _INTERVAL:
            self._read_at = now
            with contextlib.suppress(OSError):  # such as for want of a descriptor
                self._readings.append(read())
        return bool(self._readings) and busy_percent(self._readings[0], self._readings[-1]) > SATURATED


def usable_cores() -> int:
    return min([len(_allowed_cores()), *(math.ceil(cores) for _, cores in _quotas())])


def read() -> Reading:
    allowed = _allowed_cores()
    ours = [times for number, times in enumerate(psutil.cpu_times(percpu=True)) if number in allowed]
    seconds = sum(sum(times) for times in ours)
    idle = sum(times.idle + getattr(times, "iowait", 0) for times in ours)
    reading: Reading = {None: Seconds(seconds - idle, seconds)}
    for folder, cores in _quotas():
        microseconds = cgroups.table(folder / "cpu.stat").get("usage_usec", 0)
        nanoseconds = sum(cgroups.numbers(folder, "cpuacct.usage"))
        reading[folder] = Seconds(microseconds / 1e6 + nanoseconds / 1e9, cores * time.monotonic())
    return reading


def busy_percent(earlier: Reading, later: Reading) -> int:
    """Of whichever limit was nearest."""
    pairs = [(earlier[limit], later[limit]) for limit in earlier.keys() & later.keys()]
    shares = [(new.busy - old.busy) / (new.allowed - old.allowed) for old, new in pairs if new.allowed > old.allowed]
    return min(100, round(100 * max([0, *shares])))


def _allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _quotas() -> Iterator[tuple[Path, float]]:
    for folder in cgroups.folders("cpu"):
        match cgroups.numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                yield folder, quota / period
