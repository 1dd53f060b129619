"""The page of episodes, newest first: a task's, those with one kind of mask, or all."""

from collections.abc import Container, Iterator
from xml.etree.ElementTree import Element

from broker.console.text import counted, printable
from broker.journal.episodes import summary_of
from broker.journal.index import OPEN, SCORED, Index
from broker.journal.rows import task_name
from broker.journal.store import Entry, Store
from broker.journal.tasks import Tasks
from broker.monitor.explorer import EPISODES, TRANSCRIPT
from broker.monitor.explorer.filters import Filters
from broker.monitor.explorer.markup import Content, Page, address, element, link, table
from broker.monitor.explorer.tasks import WHOLE_TASKS
from broker.monitor.journal_rows import episode_cells, episode_row, task_cells, task_row
from broker.wire import broker_pb2 as pb

_COLUMNS = ("episode", "verdict", "task", "job", "version", "seeded", "seconds", "bundle")


def episodes_page(filters: Filters, index: Index, store: Store) -> Page:
    states: dict[str, Container[int]] = {kind: [state] for kind, state in sorted(index.kinds.items())}
    states = {"scored": [SCORED], "open": [OPEN], "masked": set(index.kinds.values())} | states
    rows = list(filters.rows(only_rollouts=False))
    if verdict := filters["verdict"]:
        rows = [row for row in rows if index.states[row] in states.get(verdict, ())]
    shown, pager = filters.paged(rows[::-1])
    parts = [filters.form({"verdict": states}), *_figures_of_task(filters, index)]
    parts.append(element("p", f"{counted(len(rows), 'episode')}." if rows else "The journal has none."))
    if shown:
        headings = {column: column for column in _COLUMNS if column not in ("task", "bundle") or not filters[column]}
        entries = filter(None, (store.entry(index.seqs[row]) for row in shown))
        parts += [table(headings, list(map(_row, entries))), pager]
    return Page(200, f"Episodes of {filters['task']}" if filters["task"] else "Episodes", parts, filters.bundle)


def address_of_task(seed: pb.Seed) -> str:
    return address(EPISODES, bundle=seed.bundle, split=seed.task.split, task=task_name(seed.task))


def _figures_of_task(filters: Filters, index: Index) -> Iterator[Element]:
    if not filters["task"]:
        return
    for result in Tasks(index, filters.rows(only_rollouts=True), WHOLE_TASKS).results:
        cells = task_cells(task_row(result, WHOLE_TASKS))
        figures = [f"{name} {cells[name]}" for name in ("split", "plays", "mean", "spread", "masked")]
        yield element("p", printable(", ".join(filter(None, [*figures, result.finding]))))


def _row(entry: Entry) -> dict[str, Content]:
    row = episode_row(summary_of(entry))
    cells = episode_cells(row)
    episode = link(entry.episode, address(TRANSCRIPT, id=entry.episode))
    task = link(cells["task"], address_of_task(entry.first.seeded.seed))
    return {**cells, "episode": episode, "task": task, "version": row["version"]}
