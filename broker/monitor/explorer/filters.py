"""Which episodes a page's address means, and the form and the links that change it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar
from xml.etree.ElementTree import Element

from broker.console.text import printable
from broker.console.times import time_in
from broker.episodes import BrokerError
from broker.journal.index import Index, Subject
from broker.monitor.explorer import Question
from broker.monitor.explorer.markup import Page, address, element, link

ROWS_PER_PAGE = 100
_CHOICES = ("job", "version", "split")
_TIMES = ("since", "until")
_MAX_DIGITS = 12

Item = TypeVar("Item")


class Refused(Exception):
    def __init__(self, page: Page) -> None:
        self.page = page


class Filters:
    def __init__(self, question: Question, index: Index) -> None:
        """Raises `Refused` for a bundle or a time that cannot be."""
        self._path = question.path
        self._asked = question.query
        self._index = index
        self.bundle = self["bundle"]
        self._subjects = [subject for subject in index.subjects if self.bundle in ("", subject.bundle)]
        if self.bundle and not self._subjects and self.bundle not in question.bundles:
            cause = f'The broker has no bundle "{printable(self.bundle)}", and its journal has none either.'
            raise Refused(Page(404, "Unknown bundle", [element("p", cause)]))
        try:
            self._times = [time_in(self[name].strip(), name) for name in _TIMES]
        except BrokerError as error:
            parts = [element("p", printable(str(error))), self.form()]
            raise Refused(Page(400, "Not a time", parts, self.bundle)) from None

    def __getitem__(self, name: str) -> str:
        return self._asked.get(name, "")

    def rows(self, *, only_rollouts: bool) -> Iterator[int]:
        """Those of the index that pass."""
        exact = [(name, self[name]) for name in ("bundle", "task", *_CHOICES) if self[name]]
        sought = self["search"].strip().casefold()

        def is_meant(subject: Subject) -> bool:
            is_named = all(getattr(subject, name) == value for name, value in exact)
            return is_named and sought in subject.task.casefold() and (subject.is_rollout or not only_rollouts)

        return self._index.rows(is_meant, *self._times)

    def leading_to(self, path: str, **changes: str) -> str:
        """Another page's address, for the same episodes."""
        return address(path, **{name: self[name] for name in ("bundle", *_CHOICES, *_TIMES)} | changes)

    def changed(self, **changes: str) -> str:
        """This page's address, from its first rows."""
        return address(self._path, **self._asked | {"page": ""} | changes)

    def form(self, more: Mapping[str, Iterable[str]] | None = None) -> Element:
        """`more` are further choices."""
        choices = {name: sorted({getattr(each, name) for each in self._subjects}) for name in _CHOICES}
        fields = {} if self["task"] else {"search": self._input("search", "part of a task's name")}
        fields |= {name: self._select(name, values) for name, values in {**choices, **(more or {})}.items()}
        fields |= {name: self._input(name, "2h, or 2026-01-31T09:00") for name in _TIMES}
        kept = [name for name in ("bundle", "task", "sort") if self[name]]
        return element(
            "form",
            *(element("label", name, field) for name, field in fields.items()),
            *(element("input", type="hidden", name=name, value=self[name]) for name in kept),
            element("button", "Filter"),
        )

    def paged(self, items: Sequence[Item]) -> tuple[Sequence[Item], Element]:
        """Those of the page that is asked for, or of the nearest, and the links to the others."""
        last = math.ceil(len(items) / ROWS_PER_PAGE)
        asked = self["page"][:_MAX_DIGITS]
        number = max(1, min(last, int(asked) if asked.isdecimal() else 1))
        back = {"first": 1, "previous": number - 1} if number > 1 else {}
        on = {"next": number + 1, "last": last} if number < last else {}
        before, after = ([link(name, self.changed(page=str(to))) for name, to in way.items()] for way in (back, on))
        pager = element("nav", *before, element("small", f"page {number:,} of {last:,}"), *after)
        return items[(number - 1) * ROWS_PER_PAGE : number * ROWS_PER_PAGE], pager

    def _input(self, name: str, hint: str) -> Element:
        return element("input", name=name, value=self[name], placeholder=hint)

    def _select(self, name: str, values: Iterable[str]) -> Element:
        select = element("select", name=name)
        for value in dict.fromkeys(["", *values, self[name]]):
            option = element("option", printable(value) or "any", value=value)
            if value == self[name]:
                option.set("selected", "")
            select.append(option)
        return select
