"""`episode-broker tasks`: how each task's episodes went, and which tasks teach nothing."""

import argparse
import json

from broker.cli.journal import JournalOptions, ask, print_table, read_journal_options
from broker.console.options import option
from broker.console.times import seconds_in
from broker.episodes import BrokerError
from broker.journal.tasks import list_tasks
from broker.monitor.journal_rows import task_cells, task_row, tasks_in_short
from broker.wire import broker_pb2 as pb


class TasksOptions(JournalOptions):
    by_job: bool = option(False, "", "a line for each job of a task")
    every: str = option("", "SPAN", "a line for each period of this length (10m, 2h, 1d), counted from --since")


def run(arguments: argparse.Namespace) -> None:
    options = read_journal_options(TasksOptions, arguments)
    query = pb.ListTasksRequest(**options.scope(), by_job=options.by_job, period=_period(options.every))
    pages = ask(options, lambda store: list_tasks(store, query), lambda client: client.list_tasks(query))
    rows = [task_row(result, query) for page in pages for result in page.results]
    if options.as_json:
        for row in rows:
            print(json.dumps(row))
        return
    if rows:
        print_table([task_cells(row) for row in rows])
        print()
    print(tasks_in_short(pages[0], query))
    if len(rows) < pages[0].total:
        print(f"(the first {len(rows)}; see --limit)")


def _period(text: str) -> float:
    if not text:
        return 0
    seconds = seconds_in(text)
    if seconds is None or seconds < 1:
        raise BrokerError(f'--every is "{text}". Give a span of a second or more, such as 10m, 2h or 1d.')
    return seconds
