"""How far a long command has come, on standard error: a bar in a terminal, and a line now and then in a log."""

import contextlib
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LOG_INTERVAL = 10.0


class Bar:
    def __init__(self, progress: Progress, what: str, total: int, done: int) -> None:
        self._progress = progress
        self._what = what
        self._total = total
        self._done = done
        self._task = progress.add_task(what, total=total, completed=done, note="")
        self._logged_at = time.monotonic()

    def advance(self, note: str) -> None:
        self._done += 1
        self._progress.update(self._task, completed=self._done, note=note)
        if self._progress.disable and time.monotonic() - self._logged_at > _LOG_INTERVAL:
            self._logged_at = time.monotonic()
            self._progress.console.out(f"{self._done:,} of {self._total:,} {self._what}, {note}", highlight=False)


@contextlib.contextmanager
def progress_bar(what: str, total: int, done: int = 0) -> Iterator[Bar]:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}, {task.fields[note]}")
    with Progress(
        *columns,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=Console().is_terminal,
        disable=not console.is_terminal,
    ) as progress:
        yield Bar(progress, what, total, done)
