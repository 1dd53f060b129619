"""`episode-broker check`: a trial of a source, played through a private broker so that it meets what `serve` will."""

import argparse
import contextlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import orjson
import uvloop

from broker.cli.rows import read_rows
from broker.cli.served_source import ServedSource
from broker.client import private_broker
from broker.console.options import Count, File, Seconds, option, read_options
from broker.console.text import printable
from broker.episodes import BrokerError, Task
from broker.settings import CALL_TIMEOUT, SourceOptions, checked_source
from broker.sources.check.trial import TrialReport, trial

_BUNDLE = "check"
_MARGIN = 5.0
"""Seconds by which the broker's timeouts exceed the trial's, so that the trial is the one to say what took too long."""
_FAILED_CLOSE = re.compile(r"\S+ error ((?:an episode's|the source's) close raised .*)")


class CheckOptions(SourceOptions):
    split: str = option("", "NAME", "the split of the task to play (default: the first)")
    index: Count = option(0, "N", "the task's index in the split, or the row's in --rows")
    rows: File | None = option(None, "FILE", "rows to take the task from, for a source that lists none")
    timeout: Seconds = option(CALL_TIMEOUT, "S", "how long each step may take")


def run(arguments: argparse.Namespace) -> None:
    options = read_options(CheckOptions, arguments)
    source = checked_source(arguments.source, Path())
    task = _task_in(options.rows, options.index) if options.rows else Task(options.split, options.index)
    with _failed_closes() as failed_closes:
        report = _trial_in_a_worker(source, task, options)
    report.problems += failed_closes
    if report.catalog is None:
        raise BrokerError(report.problems[0])
    print("\n".join(map(printable, report.lines())))
    if not report.ok:
        sys.exit(1)


def _trial_in_a_worker(source: str, task: Task, options: CheckOptions) -> TrialReport:
    began = time.perf_counter()
    try:
        with private_broker(f"{_BUNDLE}={source}", *_flags_to_serve(options)) as address:
            opening = time.perf_counter() - began
            served = ServedSource(address)
            report = uvloop.run(
                trial(served, split=task.split, index=task.index, row=task.row, timeout=options.timeout)
            )
    except BrokerError as error:
        raise BrokerError(str(error).removeprefix(f'bundle "{_BUNDLE}": ')) from None
    report.timings["open"] = [opening]
    return report


def _flags_to_serve(options: CheckOptions) -> list[str]:
    return [
        f"--sandbox={options.sandbox}",
        f"--reward={options.reward}",
        f"--deploy-timeout={options.timeout + _MARGIN}",
        f"--call-timeout={options.timeout + _MARGIN}",
        "--outage-timeout=0",
        "--workers=1",
        "--no-journal",
        "--log-level=error",
    ]


@contextlib.contextmanager
def _failed_closes() -> Iterator[list[str]]:
    """A failed close shows only in the worker's log, so that is read after the block. The rest is passed on."""
    found: list[str] = []
    stderr = sys.stderr.fileno()
    original = os.dup(stderr)
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        os.dup2(log.fileno(), stderr)
        try:
            yield found
        finally:
            os.dup2(original, stderr)
            os.close(original)
            log.seek(0)
            for line in log:
                failed = _FAILED_CLOSE.match(line)
                if not failed:
                    sys.stderr.write(line)
                elif failed[1] not in found:
                    found.append(failed[1])


def _task_in(path: Path, index: int) -> Task:
    rows = [row for _, row in read_rows(path)]
    if index >= len(rows):
        raise BrokerError(f"{path} has {len(rows)} rows. Give an --index below that.")
    return Task.named_by(rows[index], orjson.dumps(rows[index]))
