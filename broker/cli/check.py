"""`episode-broker check`: a trial of a source, played through a private broker so that it meets what `serve` will."""

import argparse
import asyncio
import os
import re
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import uvloop

from broker.cli.rows import read_rows
from broker.cli.trial import trial
from broker.cli.trial_report import TrialReport
from broker.client import private_broker
from broker.console.logs import COPY_VARIABLE
from broker.console.options import Count, File, Seconds, option, read_options
from broker.console.text import printable
from broker.episodes import FAST_LANE, BrokerError, Task
from broker.parsing import exact_json
from broker.rows.row import Row
from broker.settings.options import CALL_TIMEOUT, SourceOptions
from broker.settings.reading import checked_source
from broker.sources.spec import SourceKind, SourceSpec

_BUNDLE = "check"
_MARGIN = 5.0
"""Seconds by which the broker's timeouts exceed the trial's, so that the trial is the one to say what took too long."""
_FAILED_CLOSE = re.compile(r"^\S+ error ((?:an episode's|the source's) close raised .*)", re.MULTILINE)
"""It changes no reward, so it shows only in the worker's log."""


class CheckOptions(SourceOptions):
    split: str = option("", "NAME", "the split of the task to play (default: the first)")
    index: Count = option(0, "N", "the task's index in the split, or the row's in --rows")
    rows: File | None = option(None, "FILE", "rows to take the task from, for a source that lists none")
    timeout: Seconds = option(CALL_TIMEOUT, "S", "how long each step may take")
    all: bool = option(False, "", "for harbor:PATH, play every task untouched and with its own solution")


def run(arguments: argparse.Namespace) -> None:
    options = read_options(CheckOptions, arguments)
    source = checked_source(arguments.source, Path())
    if options.all:
        from broker.cli.check_all import check_all  # here, so that the other commands start without the sandboxes

        spec = SourceSpec(source, reward=options.reward, sandbox_options=options.sandbox_json())
        sys.exit(0 if check_all(spec, options.split) else 1)
    task = _task_in(options.rows, options.index) if options.rows else Task(options.split, options.index)
    # gRPC holds on to the first event loop that it meets, so both trials run on one.
    with (
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
        tempfile.NamedTemporaryFile("r", encoding="utf-8") as log,
    ):
        os.environ[COPY_VARIABLE] = log.name
        report = _trial_in_a_worker(runner, source, task, options)
        if report.ok and report.task and report.task.lane == FAST_LANE:
            other_lane = options.model_copy(update={"episode_api": True})
            report.compare_with_episode_api(_trial_in_a_worker(runner, source, task, other_lane))
        report.problems += dict.fromkeys(_FAILED_CLOSE.findall(log.read()))
    print("\n".join(map(printable, report.lines())))
    if not report.ok:
        sys.exit(1)


def _trial_in_a_worker(runner: asyncio.Runner, source: str, task: Task, options: CheckOptions) -> TrialReport:
    is_openenv = SourceSpec(source).kind is SourceKind.OPENENV
    began = time.perf_counter()
    try:
        with private_broker(f"{_BUNDLE}={source}", *_flags_to_serve(options)) as address:
            opening = time.perf_counter() - began
            report = runner.run(trial(address, task, is_openenv=is_openenv, timeout=options.timeout))
    except BrokerError as error:
        raise BrokerError(str(error).removeprefix(f'bundle "{_BUNDLE}": ')) from None
    report.timings = {"open": [opening], **report.timings}
    return report


def _flags_to_serve(options: CheckOptions) -> list[str]:
    return [
        *options.as_flags(),
        f"--deploy-timeout={options.timeout + _MARGIN}",
        f"--call-timeout={options.timeout + _MARGIN}",
        "--outage-timeout=0",
        "--workers=1",
        "--no-journal",
        "--log-level=error",
    ]


def _task_in(path: Path, index: int) -> Task:
    rows = [row for _, row in read_rows(path)]
    if index >= len(rows):
        raise BrokerError(f"{path} has {len(rows)} rows. Give an --index below that.")
    row = Row.of_file(rows[index])
    return replace(row.task, row=exact_json.dumps(row.fields))
