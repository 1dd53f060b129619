"""`episode-broker check`."""

import argparse
import sys
import tempfile
from pathlib import Path

import orjson
import uvloop

from broker.cli.rows import read_rows
from broker.console.options import Count, File, Seconds, option, read_options
from broker.console.text import printable
from broker.episodes import BrokerError, Task
from broker.settings import CALL_TIMEOUT, SourceOptions, checked_source
from broker.sources.check.trial import trial
from broker.sources.spec import SourceSpec
from broker.workers.scratch import new_worker_id, self_cleaning


class CheckOptions(SourceOptions):
    split: str = option("", "NAME", "the split of the task to play (default: the first)")
    index: Count = option(0, "N", "the task's index in the split, or the row's in --rows")
    rows: File | None = option(None, "FILE", "rows to take the task from, for a source that lists none")
    timeout: Seconds = option(CALL_TIMEOUT, "S", "how long each step may take")


def run(arguments: argparse.Namespace) -> None:
    options = read_options(CheckOptions, arguments)
    spec = SourceSpec(checked_source(arguments.source, Path()), options.sandbox, options.reward)
    task = _task_in(options.rows, options.index) if options.rows else Task(options.split, options.index)
    with tempfile.TemporaryDirectory() as root, self_cleaning(Path(root), new_worker_id()) as scratch:
        source = spec.load(scratch.files)
        report = uvloop.run(trial(source, split=task.split, index=task.index, row=task.row, timeout=options.timeout))
    if report.catalog is None:
        raise BrokerError(report.problems[0])
    print("\n".join(map(printable, report.lines())))
    if not report.ok:
        sys.exit(1)


def _task_in(path: Path, index: int) -> Task:
    rows = [row for _, row in read_rows(path)]
    if index >= len(rows):
        raise BrokerError(f"{path} has {len(rows)} rows. Give an --index below that.")
    return Task.named_by(rows[index], orjson.dumps(rows[index]))
