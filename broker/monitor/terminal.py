"""A status laid out for a terminal. Everything is given to rich as `Text`, so nothing in it is read as markup."""

from collections.abc import Iterator

from rich import table as rich_table
from rich.cells import cell_len, set_cell_size
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from broker.monitor.trouble import Condition, by_bundle
from broker.monitor.view import Brief, Detail, Note, Overview, Table, detail_of, overview_of
from broker.wire import broker_pb2 as pb

MOST_IN_FULL = 3
"""The tables of more bundles would push their trouble off the screen."""
_ALWAYS_RANKED = 12
_GAP = 2
_NARROWEST_NAME = 6
_STYLES = {
    Condition.FAILING: "bold red",
    Condition.TROUBLED: "bold yellow",
    Condition.SLOW: "cyan",
    Condition.IDLE: "dim",
    Condition.HEALTHY: "green",
}


def draw(status: pb.StatusResponse, width: int, chosen: str = "") -> Group:
    """`chosen` names the only bundle to show in full."""
    overview = overview_of(status)
    facts = {each.bundle.name: each for each in by_bundle(status)}
    in_full = {chosen} if chosen or len(facts) > MOST_IN_FULL else facts.keys()
    blocks = [list(_note(notice)) for notice in overview.notices]
    if len(facts) > 1:
        blocks.append(list(_ranking(overview, width)))
    for brief in overview.bundles:
        if brief.key in in_full:
            blocks.append(list(_brief(brief)))
            blocks += _detail(detail_of(facts[brief.key]), width)
        elif not chosen and _needs_a_look(brief):
            blocks.append(list(_brief(brief)))
    if overview.incidents:
        blocks.append(_listed("Incidents", overview.incidents))
    if not chosen and len(facts) > MOST_IN_FULL:
        blocks.append([Text("Add --detail NAME for a bundle's tables and workers.", "dim")])
    spaced = [part for block in blocks for part in (Text(), *block)]
    return Group(*spaced[1:])


def _ranking(overview: Overview, width: int) -> Iterator[RenderableType]:
    bundles = overview.bundles
    listed = bundles[:_ALWAYS_RANKED] + list(filter(_needs_a_look, bundles[_ALWAYS_RANKED:]))
    columns = ("bundle", "condition", *bundles[0].figures)
    rows = [(brief.name, brief.condition, *brief.figures.values()) for brief in listed]
    yield _table(Table(overview.headline, columns, rows, names=2), width)
    if len(listed) < len(bundles):
        yield Text(f"and {len(bundles) - len(listed)} more with no trouble", "dim")


def _needs_a_look(brief: Brief) -> bool:
    return brief.condition not in (Condition.IDLE, Condition.HEALTHY)


def _brief(brief: Brief) -> Iterator[RenderableType]:
    yield Text.assemble((brief.name, "bold"), " is ", _cell(brief.condition), ": ", brief.summary)
    for note in brief.notes:
        yield from _note(note)


def _detail(detail: Detail, width: int) -> Iterator[list[RenderableType]]:
    for table in detail.tables:
        yield [_table(table, width)]
    if detail.masks:
        yield _listed("Masks since the start", detail.masks)
    yield [_table(detail.workers, width) if detail.workers.rows else Text("No workers.")]


def _listed(title: str, notes: list[Note]) -> list[RenderableType]:
    return [Text(title, "bold"), *(line for note in notes for line in _note(note))]


def _note(note: Note) -> Iterator[RenderableType]:
    clock = f"{note.at}  " if note.at else ""
    style = _STYLES[note.condition] if note.condition not in (None, Condition.HEALTHY) else ""
    yield Text.assemble((clock, "dim"), (note.text, style))
    if note.reason:
        yield _indented(Text(note.reason))
    if note.episode:
        yield _indented(Text(f"episode-broker episodes {note.episode}", "dim"))


def _indented(text: Text) -> Padding:
    return Padding(text, (0, 0, 0, _GAP), expand=False)


def _cell(text: str) -> Text:
    return Text(text, _STYLES[text] if isinstance(text, Condition) else "")


def _fitted(name: str, width: int) -> str:
    """Its middle gives way, since names mostly differ at their ends."""
    if cell_len(name) <= width:
        return name
    start = width // 3
    return f"{set_cell_size(name, start)}…{set_cell_size(name[::-1], width - start - 1)[::-1]}"


def _table(table: Table, width: int) -> Group:
    """Long names give way, since a figure that is cut short is a wrong figure."""
    widths = [max(Text(cell).cell_len for cell in column) for column in zip(table.columns, *table.rows, strict=True)]
    room = width - _GAP * (len(widths) - 1)
    while sum(widths) > room:
        widest_name = max(widths[: table.names])
        if widest_name <= _NARROWEST_NAME:
            break
        widths[widths.index(widest_name)] -= 1
    drawn = rich_table.Table(box=None, padding=(0, _GAP // 2), pad_edge=False, header_style="dim")
    for index, column in enumerate(table.columns):
        drawn.add_column(column, justify="left" if index < table.names else "right", width=widths[index], no_wrap=True)
    for row in table.rows:
        drawn.add_row(*map(_cell, map(_fitted, row, widths)))
    return Group(Text(table.title, "bold"), drawn)
