"""Opens a bundle of thousands of tasks in a time that grows only with their number, and shows how far it is.

AgentEnv prepares a bundle for stores that last and that processes share. A worker's are its own, and scratch. So three
of AgentEnv's habits only cost time here:

- It commits about five times for each task, and waits for the disk each time.
- It locks a file for each task, so that the workers of a host take turns. Those files are never removed.
- It finds each task's version by a search through all that it has written.
"""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

from agent_env.bundle import BundleKind
from agent_env.config import get_config

from broker.console.logs import opening_log
from broker.sources.agentenv.lanes import unknown_version

_MANY_TASKS = 500
_PROGRESS_SECONDS = 2


@contextmanager
def shortcuts() -> Iterator[None]:
    """Spans `prepare_bundle`. On a version of AgentEnv that we have not read, it does nothing."""
    if unknown_version():
        yield
        return
    writing = import_module("agent_env.bundle.materialize")
    get_config().local_namespace_document_store()._conn.execute("PRAGMA synchronous=OFF")
    with (
        mock.patch.object(writing, "locked_ids", functools.partial(_without_tasks, writing.locked_ids)),
        mock.patch.object(writing.Materialization, "version_of", _version_of),
    ):
        yield


def progress(bundle: str, tasks: int) -> Callable[[str], None]:
    """Takes AgentEnv's lines: one for each thing that it has written, and one before each long wait."""
    written = 0
    said_at = time.monotonic()
    if tasks >= _MANY_TASKS:
        opening_log.info('opening "%s": reading %s tasks', bundle, f"{tasks:,}")

    def hear(line: str) -> None:
        nonlocal written, said_at
        if "can take minutes" in line:
            opening_log.info('opening "%s": %s', bundle, line)
        written += line.startswith("tasks/")
        if tasks >= _MANY_TASKS and written and time.monotonic() - said_at >= _PROGRESS_SECONDS:
            said_at = time.monotonic()
            opening_log.info('opening "%s": %s of %s tasks are stored', bundle, f"{written:,}", f"{tasks:,}")

    return hear


def _without_tasks(locked_ids: Callable[[Any], list[str]], plan: Any) -> list[str]:
    tasks = {entry.id for entry in plan.bundle.bundle.entries if entry.kind is BundleKind.TASK}
    return [each for each in locked_ids(plan) if each not in tasks]


def _version_of(written: Any, store: str, entity: str) -> int:
    kept = vars(written)  # it is frozen
    if "versions" not in kept:
        kept["versions"] = {(done.write.kind.store, done.write.id): done.version for done in written.writes}
    return int(kept["versions"][store, entity])
