"""A view laid out for a terminal. Everything is given to rich as `Text`, so nothing in it is read as markup."""

from collections.abc import Iterator

from rich import table as rich_table
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from broker.monitor.view import BundleView, Table, View

_GAP = 2
_NARROWEST_NAME = 6


def draw(view: View, width: int) -> Group:
    parts: list[RenderableType] = [Text(notice, "bold red") for notice in view.notices]
    for bundle in view.bundles:
        parts += [*_bundle(bundle, width), Text()]
    return Group(*parts, _table(view.workers, width) if view.workers.rows else Text("No workers."))


def _bundle(bundle: BundleView, width: int) -> Iterator[RenderableType]:
    yield Text.assemble((bundle.name, "bold cyan"), ": ", bundle.summary)
    if bundle.advice:
        yield Text(bundle.advice, "bold yellow")
    for table in bundle.tables:
        yield Text()
        yield _table(table, width)
    if bundle.masks:
        yield Text()
        yield Text("Masked, with the latest reason", "bold")
    for mask in bundle.masks:
        yield Text.assemble(mask.job, "  ", (mask.kind, "red"), "  ", mask.rate)
        yield Padding(Text(mask.reason, "dim"), (0, 0, 0, _GAP), expand=False)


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
        drawn.add_row(*map(Text, row))
    return Group(Text(table.title, "bold"), drawn)
