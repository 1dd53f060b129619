"""What a stretch of load costs a contender's processes, read from Linux's own accounts."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import psutil

Figures = dict[str, float]

_QUIET_WINDOW = 0.05
_QUIET_SHARE = 0.05
_MOST_QUIET_WINDOWS = 60


def cpu_seconds(pid: int) -> float:
    """Over all of its threads, living or ended, in nanoseconds. The id is what clock_getcpuclockid(3) gives."""
    return time.clock_gettime(~pid << 3 | 2)


def megabytes(file: str, field: str) -> float:
    return int(re.search(rf"^{field}:\s+(\d+) kB", Path(file).read_text(), re.MULTILINE)[1]) * 1024 / 1e6


def anonymous_megabytes() -> float:
    """Of the whole machine. A page that forks share counts once."""
    return megabytes("/proc/meminfo", "AnonPages")


def machine_cpu_seconds() -> float:
    """Of everything but this process. It is sampled at each tick, and includes the kernel's own threads."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system - time.process_time()


async def until_quiet(cpu: Callable[[], float]) -> float:
    """Waits out the teardowns and commits that trail the last reply. Returns the CPU used by then."""
    used = cpu()
    for _ in range(_MOST_QUIET_WINDOWS):
        await asyncio.sleep(_QUIET_WINDOW)
        earlier, used = used, cpu()
        if abs(used - earlier) < _QUIET_WINDOW * _QUIET_SHARE:
            break
    return used


class Meter:
    def __init__(self, parts: Mapping[str, list[int]]) -> None:
        self._parts = parts
        self.pids = [pid for pids in parts.values() for pid in pids]

    def cpu(self) -> Figures:
        return {part: sum(map(cpu_seconds, pids)) for part, pids in self._parts.items()}

    def memory(self, field: str = "VmRSS") -> Figures:
        return {
            part: sum(megabytes(f"/proc/{pid}/status", field) for pid in pids) for part, pids in self._parts.items()
        }

    async def quiet(self) -> Figures:
        await until_quiet(lambda: sum(self.cpu().values()))
        return self.cpu()

    async def measure(self, load: Awaitable[list[float]]) -> Figures:
        """`load` gives the seconds that each unit of work took. CPU and rates are for one such unit."""
        before = await self.quiet()
        for pid in self.pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak of resident memory
        began, own_before = time.perf_counter(), time.process_time()
        latencies = sorted(await load)
        seconds, own, count = time.perf_counter() - began, time.process_time() - own_before, len(latencies)
        cpu = {f"{part}_cpu_ms": (used - before[part]) * 1000 / count for part, used in (await self.quiet()).items()}
        peaks = {f"{part}_peak_mb": peak for part, peak in self.memory("VmHWM").items()}
        return {
            "count": count,
            "seconds": seconds,
            "per_second": count / seconds,
            "p50_ms": latencies[count // 2] * 1000,
            "p99_ms": latencies[count * 99 // 100] * 1000,
            "cpu_ms": sum(cpu.values()),
            "peak_mb": sum(peaks.values()),
            "load_cpu_ms": own * 1000 / count,
            **cpu,
            **peaks,
        }
