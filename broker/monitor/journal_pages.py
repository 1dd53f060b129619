"""The pages that the status page leads to: a bundle's tasks, a task's episodes, and one episode's transcript.

Each is built as a tree, in which other people's text can only be text.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, Protocol
from urllib.parse import urlencode
from xml.etree.ElementTree import Element, tostring

from broker.console.text import printable
from broker.episodes import BrokerError
from broker.monitor.conversation import conversation_of
from broker.monitor.journal_rows import Cells, episode_cells, episode_row, task_cells, task_row, tasks_in_short
from broker.values import valid
from broker.wire import broker_pb2 as pb

_MOST_ROWS = 500
_FIGURES = ("plays", "mean", "spread", "masked", "seconds")
_PROSE = ("note", "verdict")


class JournalReader(Protocol):
    """See `broker.journal.reader.Reader`."""

    def episodes(self, query: pb.ListEpisodesRequest) -> AsyncIterator[pb.ListEpisodesResponse]: ...
    def tasks(self, query: pb.ListTasksRequest) -> AsyncIterator[pb.ListTasksResponse]: ...


class Page(NamedTuple):
    status: int
    title: str
    parts: Sequence[Element]

    def html(self) -> str:
        title = printable(self.title)
        head = _element(
            "head",
            _element("meta", charset="utf-8"),
            _element("meta", name="viewport", content="width=device-width, initial-scale=1"),
            _element("title", f"{title} - episode-broker"),
            _element("link", rel="icon", href="icon.svg"),
            _element("link", rel="stylesheet", href="page.css"),
        )
        icon = _element("img", src="icon.svg", alt="", width="20", height="20")
        header = _element("header", icon, _element("h1", "episode-broker"), _element("a", "status", href="./"))
        main = _element("main", _element("section", _element("h2", title), *self.parts))
        document = _element("html", head, _element("body", header, main), lang="en")
        return f"<!doctype html>{tostring(document, 'unicode', method='html')}"


Query = Mapping[str, str]


async def journal_page(reader: JournalReader, path: str, query: Query) -> Page:
    try:
        return await PAGES[path](reader, {name: valid(value) for name, value in query.items()})
    except BrokerError as error:
        return Page(503, "The journal cannot be read", [_element("p", printable(str(error)))])


async def _tasks(reader: JournalReader, asked: Query) -> Page:
    query = pb.ListTasksRequest(bundle=asked.get("bundle", ""), limit=_MOST_ROWS)
    answers = [answer async for answer in reader.tasks(query)]
    results = [result for answer in answers for result in answer.results]
    parts = [_element("p", tasks_in_short(answers[0], query))]
    if results:
        rows = [task_cells(task_row(result, query)) for result in results]
        links = [_address("episodes", bundle=result.bundle, task=result.task) for result in results]
        parts.append(_table(rows, "task", links, without=["bundle"] if query.bundle else []))
    if len(results) < answers[0].total:
        parts.append(_element("small", f"These are the first {len(results)}. `episode-broker tasks` lists them all."))
    return Page(200, f"Tasks of {query.bundle}" if query.bundle else "Tasks", parts)


async def _episodes(reader: JournalReader, asked: Query) -> Page:
    query = pb.ListEpisodesRequest(bundle=asked.get("bundle", ""), task=asked.get("task", ""), limit=_MOST_ROWS)
    rows = [episode_cells(episode_row(episode)) async for episode in reader.episodes(query)]
    title = f"Episodes of {query.task}" if query.task else "Episodes"
    if not rows:
        return Page(200, title, [_element("p", "The journal has none.")])
    links = [_address("episode", id=row["episode"]) for row in rows]
    parts = [_table(rows, "episode", links, without=[name for name in ("bundle", "task") if asked.get(name)])]
    if len(rows) == _MOST_ROWS:
        parts.append(_element("small", f"These are the newest {len(rows)}. `episode-broker episodes` lists them all."))
    return Page(200, title, parts)


async def _episode(reader: JournalReader, asked: Query) -> Page:
    query = pb.ListEpisodesRequest(episode=asked.get("id", ""))
    found = [episode async for episode in reader.episodes(query)] if query.episode else []
    if not found:
        return Page(404, "No such episode", [_element("p", "Another broker played it, or it has been forgotten.")])
    conversation = conversation_of(found[0])
    facts = _element("dl", classes="facts")
    for name, fact in conversation.facts.items():
        facts.extend([_element("dt", name), _element("dd", fact)])
    turns = _element("ul", classes="conversation")
    for turn in conversation.turns:
        said = _element("pre", "\n".join(turn.lines))
        cells = (_element("time", turn.after), _element("b", turn.speaker), said)
        turns.append(_element("li", *cells, classes=f"by-{turn.speaker}"))
    return Page(200, "Transcript", [facts, turns])


PAGES: dict[str, Callable[[JournalReader, Query], Awaitable[Page]]] = {
    "/tasks": _tasks,
    "/episodes": _episodes,
    "/episode": _episode,
}


def _table(rows: Sequence[Cells], linked: str, links: Sequence[str], without: Sequence[str]) -> Element:
    """Each row leads to its link from the column `linked`, which comes first."""
    columns = [name for name in rows[0] if name != linked and name not in without]
    headings = (_element("th", name, classes=_class_of(name)) for name in (linked, *columns))
    table = _element("table", _element("tr", *headings))
    for row, link in zip(rows, links, strict=True):
        name = printable(row[linked])
        first = _element("td", _element("a", name, href=link, title=name, classes="clipped"), classes="words")
        others = (_element("td", printable(row[column]), classes=_class_of(column)) for column in columns)
        table.append(_element("tr", first, *others))
    return _element("div", table, classes="table", tabindex="0")


def _class_of(column: str) -> str:
    if column in _FIGURES:
        return "figure"
    return "words prose" if column in _PROSE else "words"


def _address(page: str, **query: str) -> str:
    return f"{page}?{urlencode(query)}"


def _element(tag: str, /, *content: str | Element, classes: str = "", **attributes: str) -> Element:
    """Its content is one text, or elements."""
    element = Element(tag, attributes | {"class": classes} if classes else attributes)
    for part in content:
        if isinstance(part, str):
            element.text = part
        else:
            element.append(part)
    return element
