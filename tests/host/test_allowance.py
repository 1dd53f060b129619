"""A container's or a job's allowance, from cgroups that are laid out in a folder as the kernel shows them."""

import os
import time

import psutil
import pytest

from broker.episodes import MIB
from broker.host import cgroups, cpu
from broker.host.cpu import CpuWatch, Seconds
from broker.host.memory import allowance
from tests.stack import PATIENCE

UNLIMITED = 2**63 - 4096
"""As version 1 writes it."""


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    "files",
    [
        {
            "membership": "0::/",
            "memory.max": 100 * MIB,
            "memory.high": "max",
            "memory.current": 70 * MIB,
            "memory.stat": f"anon 1\nactive_file {10 * MIB}\ninactive_file {20 * MIB}",
        },
        {
            "membership": "0::/slurm/job_7/step_0",
            "slurm/job_7/step_0/memory.max": "max",
            "slurm/job_7/memory.high": 100 * MIB,
            "slurm/job_7/memory.current": 40 * MIB,
        },
        {
            "membership": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/",
            "memory/memory.limit_in_bytes": 100 * MIB,
            "memory/memory.usage_in_bytes": 70 * MIB,
            "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {30 * MIB}",
        },
        {
            "membership": "0::/pod/container",
            "pod/container/memory.max": 100 * MIB,
            "pod/memory.max": 200 * MIB,
            "pod/memory.current": 140 * MIB,
        },
    ],
    ids=["a container", "a Slurm job", "a container under version 1", "a neighbour has filled the pod"],
)
def test_the_allowance_is_the_tightest_cgroups_and_its_cache_counts_as_free(lay_out, files):
    lay_out(files)
    assert allowance()[:2] == (100 * MIB, 60 * MIB)


@pytest.mark.parametrize("files", [{}, {"membership": "4:memory:/", "memory/memory.limit_in_bytes": UNLIMITED}])
def test_without_a_limit_it_is_the_machine(lay_out, files):
    lay_out(files)
    assert (allowance().limit, allowance().name) == (psutil.virtual_memory().total, "")


@pytest.mark.parametrize("variables", [{"MEM_PER_NODE": "120"}, {"MEM_PER_CPU": "30", "CPUS_ON_NODE": "4"}])
def test_a_slurm_job_without_cgroups_has_what_it_asked_for(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert allowance().limit == 120 * MIB


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"membership": "0::/a", "a/cpu.max": "max 100000", "cpu.max": "50000 100000"}, 1),
        ({"membership": "1:cpu,cpuacct:/", "cpu/cpu.cfs_quota_us": 250000, "cpu/cpu.cfs_period_us": 100000}, 3),
        ({"membership": "1:cpu,cpuacct:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_a_quota_lowers_the_cores(lay_out, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    lay_out(files)
    assert cpu.usable_cores() == cores


def test_a_quota_that_is_half_used_counts_on_an_idle_machine(lay_out, tmp_path):
    lay_out({"membership": "0::/", "cpu.max": "50000 100000", "cpu.stat": "usage_usec 7000000"})
    earlier = cpu.read()
    later = {limit: Seconds(busy + 1, allowed + (2 if limit else 100)) for limit, (busy, allowed) in earlier.items()}
    assert earlier[tmp_path].busy == 7
    assert (cpu.busy_percent(earlier, later), cpu.busy_percent(earlier, earlier)) == (50, 0)


def test_a_process_that_fills_the_one_core_that_it_may_use_finds_itself_short_of_cpu():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        watch = CpuWatch()
        began = time.monotonic()
        assert not watch.is_short(began)
        while not watch.is_short(time.monotonic()):
            assert time.monotonic() - began < PATIENCE
    finally:
        os.sched_setaffinity(0, allowed)
