"""The memory that this process and its neighbours may use."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from broker.episodes import MIB
from broker.host import cgroups


class Allowance(NamedTuple):
    limit: int
    available: int
    name: str
    """The same for the processes of one host that share it. Empty for the whole machine."""


def allowance() -> Allowance:
    """The smallest, with no more available than under any other."""
    machine = psutil.virtual_memory()
    found = [Allowance(machine.total, machine.available, ""), *_of_cgroups(machine.total), *_of_slurm()]
    return min(found)._replace(available=min(each.available for each in found))


def _of_cgroups(most: int) -> Iterator[Allowance]:
    for folder in cgroups.folders("memory"):
        limit = min(cgroups.numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes"), default=most)
        if limit < most:
            used = sum(cgroups.numbers(folder, "memory.current", "memory.usage_in_bytes"))
            stats = cgroups.table(folder / "memory.stat")
            cache = sum(stats.get(f"total_{name}", stats.get(name, 0)) for name in ("active_file", "inactive_file"))
            yield Allowance(limit, max(0, limit - used + cache), str(folder))


def _of_slurm() -> Iterator[Allowance]:
    """For a cluster that has no cgroups for its jobs. Nothing there says how much the job uses."""
    megabytes = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE")
    if megabytes:
        yield Allowance(megabytes * MIB, megabytes * MIB, f"job {_slurm('JOB_ID')}")


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0
