"""A page, built as a tree, in which other people's text can only be text."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote, urlencode
from xml.etree.ElementTree import Element, tostring

from broker.console.text import printable
from broker.monitor.explorer import TASKS, Answer

Content = str | Element

_FIGURES = ("plays", "mean", "spread", "masked", "seconds")
_PROSE = ("note", "verdict")


class Page(NamedTuple):
    status: int
    title: str
    parts: Sequence[Element]
    bundle: str = ""
    """To which its header leads back."""

    def answer(self) -> Answer:
        title = printable(self.title)
        head = element(
            "head",
            element("meta", charset="utf-8"),
            element("meta", name="viewport", content="width=device-width, initial-scale=1"),
            element("title", f"{title} - episode-broker"),
            element("link", rel="icon", href="icon.svg"),
            element("link", rel="stylesheet", href="page.css"),
        )
        header = element(
            "header",
            element("img", src="icon.svg", alt="", width="20", height="20"),
            element("h1", "episode-broker"),
            link("status", f"./#bundle={quote(self.bundle, safe='')}" if self.bundle else "./"),
            link("tasks", address(TASKS, bundle=self.bundle)),
        )
        main = element("main", element("section", element("h2", title), *self.parts))
        document = element("html", head, element("body", header, main), lang="en")
        return Answer(self.status, f"<!doctype html>{tostring(document, 'unicode', method='html')}")


def element(tag: str, /, *content: Content, classes: str = "", **attributes: str) -> Element:
    """Its content is one text, or elements, or a text and then elements."""
    made = Element(tag, attributes | {"class": classes} if classes else attributes)
    for part in content:
        if isinstance(part, str):
            made.text = part
        else:
            made.append(part)
    return made


def link(text: str, to: str) -> Element:
    return element("a", printable(text), href=to)


def address(path: str, /, **query: str) -> str:
    """From a page beside it."""
    given = {name: value for name, value in query.items() if value}
    return f"{path.removeprefix('/')}?{urlencode(given)}".removesuffix("?")


def table(headings: Mapping[str, Content], rows: Sequence[Mapping[str, Content]]) -> Element:
    """Of the columns that have headings."""
    made = element("table", element("tr", *(_cell("th", column, each) for column, each in headings.items())))
    for row in rows:
        made.append(element("tr", *(_cell("td", column, row[column]) for column in headings)))
    return element("div", made, classes="table", tabindex="0")


def _cell(tag: str, column: str, content: Content) -> Element:
    content = printable(content) if isinstance(content, str) else content
    if column in _FIGURES:
        return element(tag, content, classes="figure")
    return element(tag, element("span", content, classes="prose" if column in _PROSE else "name"), classes="words")
