"""A failed close shows only in the worker's log, so `check` reads that. The rest of it is passed on as it comes."""

import contextlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import TextIO

_FAILED_CLOSE = re.compile(r"\S+ error ((?:an episode's|the source's) close raised .*)")
_POLL_INTERVAL = 0.1


@contextlib.contextmanager
def watch_for_failed_closes() -> Iterator[list[str]]:
    """Gives those that the block's child processes log. A file holds the log, since a pipe may never be closed."""
    found: list[str] = []
    stderr = sys.stderr.fileno()
    done = threading.Event()
    with (
        tempfile.NamedTemporaryFile("ab") as written,
        open(written.name, errors="replace") as log,
        open(os.dup(stderr), "w", buffering=1, errors="replace") as original,
    ):
        follower = threading.Thread(target=_sift, args=(log, done, found, original))
        follower.start()
        os.dup2(written.fileno(), stderr)
        try:
            yield found
        finally:
            os.dup2(original.fileno(), stderr)
            done.set()
            follower.join()


def _sift(log: TextIO, done: threading.Event, found: list[str], rest: TextIO) -> None:
    for line in _lines_until(done, log):
        failed = _FAILED_CLOSE.match(line)
        if not failed:
            print(line, file=rest)
        elif failed[1] not in found:
            found.append(failed[1])


def _lines_until(done: threading.Event, log: TextIO) -> Iterator[str]:
    unfinished = ""
    last_look = False
    while not last_look:
        last_look = done.wait(_POLL_INTERVAL)
        *lines, unfinished = (unfinished + log.read()).split("\n")
        yield from lines
    if unfinished:
        yield unfinished
