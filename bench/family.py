"""What a stretch of load costs a contender together with every process that it starts, however briefly.

A process's CPU is in its own clock until it is reaped, and then in its parent's account of its children. An orphan's
would go to init, so this process adopts orphans while it measures.
"""

import contextlib
import ctypes
import os
import time
from collections.abc import Awaitable, Iterable, Iterator

import psutil

from bench.meter import Figures, Meter, cpu_seconds, machine_cpu_seconds, until_quiet
from tests.stack import is_running, until

_PR_SET_CHILD_SUBREAPER = 36


class Family:
    """These processes and all that they start. Whatever else this process has started must be idle."""

    def __init__(self, heads: Iterable[int]) -> None:
        members = set()
        for head in map(psutil.Process, heads):
            members |= {head, *head.children(recursive=True)}
        self._strangers = _descendants() - members

    def members(self) -> set[psutil.Process]:
        return _descendants() - self._strangers

    def living(self) -> list[int]:
        return [member.pid for member in self.members() if is_running(member.pid)]

    def cpu(self) -> float:
        total = 0
        for member in self.members():
            with contextlib.suppress(psutil.NoSuchProcess, OSError):  # reaped since it was listed
                times = member.cpu_times()
                total += cpu_seconds(member.pid) + times.children_user + times.children_system
        return total


@contextlib.contextmanager
def watching(heads: Iterable[int]) -> Iterator[Family]:
    family = Family(heads)
    _adopt_orphans(True)
    try:
        yield family
    finally:
        _adopt_orphans(False)
        for member in family.members():
            with contextlib.suppress(ChildProcessError):  # it is not an orphan
                os.waitpid(member.pid, os.WNOHANG)


async def measure_whole(meter: Meter, load: Awaitable[list[float]]) -> Figures:
    """As `Meter.measure`, with the CPU of the environments, until the last has ended and all else is quiet."""
    with watching(meter.pids) as family:
        before = await until_quiet(family.cpu)
        idle_processes = len(family.living())
        machine_before = machine_cpu_seconds()
        figures = await meter.measure(load)
        await until(lambda: len(family.living()) <= idle_processes, "every environment to end")
        seconds = await until_quiet(family.cpu) - before
        machine_seconds = machine_cpu_seconds() - machine_before
    return figures | {
        "whole_cpu_ms": 1000 * seconds / figures["count"],
        "machine_cpu_ms": 1000 * machine_seconds / figures["count"],
    }


async def in_turn(heads, run_one, count):
    """What each of `count` runs costs the heads, all that they start, and this process."""
    with watching(heads) as family:
        cpu_before = await until_quiet(family.cpu) + time.process_time()
        machine_before = machine_cpu_seconds() + time.process_time()
        began = time.perf_counter()
        for _ in range(count):
            await run_one()
        seconds = time.perf_counter() - began
        own = time.process_time()
        return {
            "count": count,
            "whole_cpu_ms": 1000 * (await until_quiet(family.cpu) + own - cpu_before) / count,
            "machine_cpu_ms": 1000 * (machine_cpu_seconds() + own - machine_before) / count,
            "episode_ms": 1000 * seconds / count,
        }


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def _adopt_orphans(adopt: bool) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, adopt, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt orphans")
