"""The benchmarks' options and fixtures, and the tables at the end of a run. Only a wrong reward fails one."""

import asyncio
import contextlib
from pathlib import Path

import pytest
import uvloop

import tests.conftest  # noqa: F401  (switches off third-party telemetry)
from bench import tables
from bench.contenders import Arena
from bench.ledger import LEDGER
from bench.results import FULL_RUN, PARTIAL_RUN, Results, describe_machine
from bench.trial import Trial, workload_of
from broker.console.process import prepare_to_serve
from broker.sandbox.fork.build import build_image
from broker.sandbox.options import SandboxOptions

RESULTS = pytest.StashKey[Results]()


def pytest_addoption(parser):
    group = parser.getgroup("bench", "episode-broker's benchmarks")
    group.addoption("--quick", action="store_true", help="one small round of each workload, whose figures mean little")
    group.addoption("--ours", action="store_true", help="leave out the peers")
    group.addoption("--results", type=Path, metavar="FILE", help=f"default: {FULL_RUN.name} or {PARTIAL_RUN.name}")
    group.addoption("--resume", action="store_true", help="run only the workloads that a broken-off run left out")


def pytest_configure(config):
    config.option.benchmark_columns = ["median", "rounds"]
    reduced = config.getoption("quick") or config.getoption("ours")
    results = Results(describe_machine(), reduced)
    if config.getoption("resume"):
        results = _resumed(results, _unfinished_path(config))
    config.stash[RESULTS] = results


def _unfinished_path(config) -> Path:
    return config.getoption("results") or PARTIAL_RUN


def _resumed(fresh: Results, path: Path) -> Results:
    if not path.is_file():
        raise pytest.UsageError(f"there is no {path} to resume. Leave out --resume.")
    earlier = Results.load(path)
    if (earlier.machine["commit"], earlier.reduced) != (fresh.machine["commit"], fresh.reduced):
        raise pytest.UsageError(f"{path} is of another commit or scale. Leave out --resume.")
    return earlier


def pytest_collection_modifyitems(config, items):
    for item in items:
        if workload_of(item.name) in config.stash[RESULTS].workloads:
            item.add_marker(pytest.mark.skip(reason="the run that is resumed has it"))


@pytest.fixture(scope="session")
def trial(pytestconfig):
    quick, ours_only = pytestconfig.getoption("quick"), pytestconfig.getoption("ours")
    prepare_to_serve()  # the load generator needs descriptors too, and its collector's pauses would read as latency
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        yield Trial(runner, pytestconfig.stash[RESULTS], _unfinished_path(pytestconfig), quick, ours_only)


@pytest.fixture(scope="session")
def ledger_image():
    return asyncio.run(build_image(LEDGER / "envs/ledger", SandboxOptions()))


@pytest.fixture
def opened(trial):
    stack = contextlib.AsyncExitStack()
    yield stack
    trial.runner.run(stack.aclose())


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
    results = config.stash[RESULTS]
    if results.workloads:
        path = config.getoption("results") or (FULL_RUN if results.is_full else PARTIAL_RUN)
        results.save(path)
        for workload in results.workloads:
            terminalreporter.section(workload, "-")
            terminalreporter.write_line(tables.figures(results, workload))
        terminalreporter.section("targets, at reduced scale" if config.getoption("quick") else "targets")
        terminalreporter.write_line(tables.targets(results))
        terminalreporter.write_line(f"\nThe figures are in {path}.")
