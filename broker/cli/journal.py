"""What `episodes` and `tasks` share: which journal they read, which part of it, and how they print a table."""

import argparse
import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from broker.client import Client
from broker.client.options import DialOptions
from broker.console.options import Count, File, JsonOptions, option, read_options
from broker.console.text import printable
from broker.console.times import time_in
from broker.episodes import BrokerError
from broker.journal.damage import read_as_it_is
from broker.journal.store import Store

_SHOWN_ROWS = 50


class JournalOptions(JsonOptions, DialOptions):
    bundle: str = option("", "NAME", "only this bundle's episodes")
    job: str = option("", "NAME", "only this job's")
    since: str = option("", "WHEN", "only those seeded since an age (600, 10m, 2h, 1d) or an ISO date and time")
    until: str = option("", "WHEN", "only those seeded before such an age or time")
    limit: Count | None = option(None, "N", f"at most N lines; 0 for all (default: {_SHOWN_ROWS}, or all with --json)")
    state_dir: File | None = option(None, "DIR", "read this folder's journal instead of asking a broker")

    @property
    def max_rows(self) -> int:
        """0 for any number."""
        if self.limit is None:
            return 0 if self.as_json else _SHOWN_ROWS
        return self.limit

    def scope(self) -> dict[str, Any]:
        """The fields that every question to the journal has. A time that was not given is 0."""
        since = time_in(self.since, "--since")
        until = time_in(self.until, "--until")
        if self.until and until <= since:
            raise BrokerError(f'--until "{self.until}" is not later than --since, so no episode lies between them.')
        return {"bundle": self.bundle, "job": self.job, "since": since, "until": until, "limit": self.max_rows}


Options = TypeVar("Options", bound=JournalOptions)
Answer = TypeVar("Answer")


def read_journal_options(model: type[Options], arguments: argparse.Namespace) -> Options:
    options = read_options(model, arguments)
    if arguments.broker and not arguments.state_dir:  # the flag beats a variable that names some broker's folder
        return options.model_copy(update={"state_dir": None})
    return options


def ask(
    options: JournalOptions,
    of_folder: Callable[[Store], Iterator[Answer]],
    of_broker: Callable[[Client], AsyncIterator[Answer]],
) -> list[Answer]:
    if options.state_dir:
        with read_as_it_is(options.state_dir) as store:
            return list(of_folder(store))

    async def gathered() -> list[Answer]:
        return [answer async for answer in of_broker(options.admin())]

    return asyncio.run(gathered())


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """Never wrapped or cut, so that an id can be copied and a line can be searched for."""
    lines = [[name.upper() for name in rows[0]]]
    lines += [list(map(printable, row.values())) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
