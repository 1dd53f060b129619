"""The page of a bundle's tasks."""

import re
from collections.abc import Callable
from typing import Any

from broker.journal.index import Index
from broker.journal.store import Store
from broker.journal.tasks import Tasks
from broker.monitor.explorer import EPISODES
from broker.monitor.explorer.filters import Filters
from broker.monitor.explorer.markup import Content, Page, element, link, table
from broker.monitor.journal_rows import task_cells, task_row, tasks_in_short
from broker.wire import broker_pb2 as pb

WHOLE_TASKS = pb.ListTasksRequest()
_COLUMNS = ("task", "note", "mean", "spread", "plays", "masked", "split")
_DESCENDING = "-"
_ORDERS: dict[str, Callable[[pb.TaskResult], Any]] = {
    "task": lambda result: re.sub(r"\d+", lambda number: number[0].zfill(20), result.task.casefold()),
    "mean": lambda result: result.mean,
    "spread": lambda result: result.spread,
    "plays": lambda result: result.scored + result.masked,
    "masked": lambda result: result.masked,
    "split": lambda result: result.split,
}


def tasks_page(filters: Filters, index: Index, store: Store) -> Page:
    tasks = Tasks(index, filters.rows(only_rollouts=True), WHOLE_TASKS)
    shown, pager = filters.paged(_sorted(tasks.results, filters["sort"]))
    found = tasks.page_of(list(shown), store)
    parts = [filters.form(), element("p", tasks_in_short(found, WHOLE_TASKS))]
    if shown:
        columns = _COLUMNS if filters.bundle else (*_COLUMNS, "bundle")
        headings = {column: _heading(column, filters) for column in columns}
        parts += [table(headings, [_row(result, filters) for result in found.results]), pager]
    return Page(200, f"Tasks of {filters.bundle}" if filters.bundle else "Tasks", parts, filters.bundle)


def _sorted(results: list[pb.TaskResult], order: str) -> list[pb.TaskResult]:
    """A task that was never scored has no mean, so it is neither the best nor the worst."""
    column = order.removeprefix(_DESCENDING)
    if column not in _ORDERS:
        return results
    in_order = sorted(results, key=_ORDERS[column], reverse=order != column)
    return sorted(in_order, key=lambda result: not result.scored) if column in ("mean", "spread") else in_order


def _heading(column: str, filters: Filters) -> Content:
    if column == "note":
        return link(column, filters.changed(sort=""))
    if column not in _ORDERS:
        return column
    arrow = {column: " ↑", _DESCENDING + column: " ↓"}.get(filters["sort"], "")
    return link(column + arrow, filters.changed(sort=_DESCENDING + column if filters["sort"] == column else column))


def _row(result: pb.TaskResult, filters: Filters) -> dict[str, Content]:
    episodes = filters.leading_to(EPISODES, bundle=result.bundle, split=result.split, task=result.task)
    return {**task_cells(task_row(result, WHOLE_TASKS)), "task": link(result.task, episodes)}
