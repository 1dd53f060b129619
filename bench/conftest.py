"""The benchmarks' options and fixtures, and the tables at the end of a run. Only a wrong reward fails one."""

import asyncio
import contextlib
from pathlib import Path

import pytest
import uvloop

import tests.conftest  # noqa: F401  (switches off third-party telemetry)
from bench import tables
from bench.contenders import Arena
from bench.results import FULL_RUN, PARTIAL_RUN, Results, describe_machine
from bench.trial import Trial
from broker.console.process import prepare_to_serve

RESULTS = pytest.StashKey[Results]()


def pytest_addoption(parser):
    group = parser.getgroup("bench", "episode-broker's benchmarks")
    group.addoption("--quick", action="store_true", help="one small round of each workload, whose figures mean little")
    group.addoption("--ours", action="store_true", help="leave out the peers")
    group.addoption("--results", type=Path, metavar="FILE", help=f"default: {FULL_RUN.name} or {PARTIAL_RUN.name}")


def pytest_configure(config):
    config.option.benchmark_columns = ["median", "rounds"]


@pytest.fixture(scope="session")
def trial(pytestconfig):
    quick, ours_only = pytestconfig.getoption("quick"), pytestconfig.getoption("ours")
    pytestconfig.stash[RESULTS] = results = Results(describe_machine(), reduced=quick or ours_only)
    prepare_to_serve()  # the load generator needs descriptors too, and its collector's pauses would read as latency
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        yield Trial(runner, results, quick, ours_only)


@pytest.fixture
def arena(tmp_path):
    with contextlib.closing(Arena(tmp_path)) as opened:
        yield opened


@pytest.fixture(scope="module")
def shared_arena(tmp_path_factory):
    with contextlib.closing(Arena(tmp_path_factory.mktemp("arena"))) as opened:
        yield opened


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if (results := config.stash.get(RESULTS, None)) and results.workloads:
        path = config.getoption("results") or (FULL_RUN if results.is_full else PARTIAL_RUN)
        results.save(path)
        for workload in results.workloads:
            terminalreporter.section(workload, "-")
            terminalreporter.write_line(tables.figures(results, workload))
        terminalreporter.section("targets, at reduced scale" if config.getoption("quick") else "targets")
        terminalreporter.write_line(tables.targets(results))
        terminalreporter.write_line(f"\nThe figures are in {path}.")
