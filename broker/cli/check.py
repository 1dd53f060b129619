"""`episode-broker check`: a trial of a source, played through a private broker so that it meets what `serve` will."""

import argparse
import asyncio
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import orjson
import uvloop

from broker.cli.failed_closes import watch_for_failed_closes
from broker.cli.rows import read_rows, task_of
from broker.cli.served_source import ServedSource
from broker.client import private_broker
from broker.console.options import Count, File, Seconds, option, read_options
from broker.console.text import printable
from broker.episodes import FAST_LANE, BrokerError, Task
from broker.settings import CALL_TIMEOUT, SourceOptions, checked_source
from broker.sources.check.trial import TrialReport, trial
from broker.sources.spec import SourceKind, SourceSpec

_BUNDLE = "check"
_MARGIN = 5.0
"""Seconds by which the broker's timeouts exceed the trial's, so that the trial is the one to say what took too long."""


class CheckOptions(SourceOptions):
    split: str = option("", "NAME", "the split of the task to play (default: the first)")
    index: Count = option(0, "N", "the task's index in the split, or the row's in --rows")
    rows: File | None = option(None, "FILE", "rows to take the task from, for a source that lists none")
    timeout: Seconds = option(CALL_TIMEOUT, "S", "how long each step may take")


def run(arguments: argparse.Namespace) -> None:
    options = read_options(CheckOptions, arguments)
    source = checked_source(arguments.source, Path())
    task = _task_in(options.rows, options.index) if options.rows else Task(options.split, options.index)
    # gRPC holds on to the first event loop that it meets, so both trials run on one.
    with watch_for_failed_closes() as failed_closes, asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        report = _trial_in_a_worker(runner, source, task, options)
        if report.ok and report.task and report.task.lane == FAST_LANE:
            other_lane = options.model_copy(update={"episode_api": True})
            report.compare_with_episode_api(_trial_in_a_worker(runner, source, task, other_lane))
    report.problems += failed_closes
    if report.catalog is None:
        raise BrokerError(report.problems[0])
    print("\n".join(map(printable, report.lines())))
    if not report.ok:
        sys.exit(1)


def _trial_in_a_worker(runner: asyncio.Runner, source: str, task: Task, options: CheckOptions) -> TrialReport:
    began = time.perf_counter()
    try:
        with private_broker(f"{_BUNDLE}={source}", *_flags_to_serve(options)) as address:
            opening = time.perf_counter() - began
            playing = trial(
                ServedSource(address),
                split=task.split,
                index=task.index,
                task_id=task.task_id,
                digest=task.digest,
                row=task.row,
                is_openenv=SourceSpec(source).kind is SourceKind.OPENENV,
                timeout=options.timeout,
            )
            report = runner.run(playing)
    except BrokerError as error:
        raise BrokerError(str(error).removeprefix(f'bundle "{_BUNDLE}": ')) from None
    report.timings["open"] = [opening]
    return report


def _flags_to_serve(options: CheckOptions) -> list[str]:
    return [
        f"--sandbox={options.sandbox}",
        f"--reward={options.reward}",
        "--episode-api" if options.episode_api else "--no-episode-api",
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
    return replace(task_of(rows[index]), row=orjson.dumps(_as_legacy(rows[index])))


def _as_legacy(row: dict[str, Any]) -> dict[str, Any]:
    """Gym never sends a typed row as it stands in its file."""
    typed = row.get("task_input")
    if isinstance(typed, dict) and isinstance(typed.get("task_data"), dict):
        return {**typed, **typed["task_data"]}
    return row
