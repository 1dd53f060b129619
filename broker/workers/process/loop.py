"""The event loop that a worker shares with its source. Nothing that one episode does stops it, or uses it up.

It is asyncio's own loop, since sources are written against that. Under uvloop a subprocess cannot open `/dev/stdin`,
and `create_subprocess_exec` refuses some of its arguments.
"""

import asyncio
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from broker.console.text import describe
from broker.sources.python.forked_children import end_if_fork

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

ON_ESCAPE: ContextVar[Callable[[BaseException], None]] = ContextVar("on_escape")
"""Told of a `SystemExit` or `KeyboardInterrupt` in any task or callback that was started from this context."""

_THREAD_NAME = "worker-loop"
_LAST_TURNS = 1.0
"""Seconds that the source's leftover tasks get to end."""

log = logging.getLogger(__name__)


class Abandoned(NamedTuple):
    """Work in an executor that goes on although its caller was cancelled."""

    since: float
    is_in_own_pool: bool
    """The executor is the source's own, so it has only so many threads."""


class WorkerLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self.abandoned: dict[Future[Any], Abandoned] = {}
        # A thread is started only when none is idle. With any bound, one episode could keep the others waiting.
        self._threads = ThreadPoolExecutor(sys.maxsize, thread_name_prefix=_THREAD_NAME)
        self._default: Executor = self._threads
        os.register_at_fork(after_in_child=self._shut_out_fork)

    @property
    def thread_count(self) -> int:
        """The threads of the default executor, busy or idle."""
        return sum(thread.name.startswith(_THREAD_NAME) for thread in threading.enumerate())

    def run(self, main: Coroutine[Any, Any, T]) -> T:
        """As `asyncio.run`, but only the end of `main` ends it, and it waits for no thread."""
        self._restore_policy()
        asyncio.wrap_future = self._wrap_future  # the other way to wait for an executor
        task = self.create_task(main)
        self._run_until_done(task)
        leftovers = asyncio.all_tasks(self)
        if leftovers:
            for leftover in leftovers:
                leftover.cancel()
            self._run_until_done(self.create_task(asyncio.wait(leftovers, timeout=_LAST_TURNS)))
        return task.result()

    def set_default_executor(self, executor: Executor) -> None:
        self._default = executor

    def run_in_executor(
        self, executor: Executor | None, func: Callable[[*Arguments], T], *args: *Arguments
    ) -> asyncio.Future[T]:
        executor = executor or self._default
        if isinstance(executor, ThreadPoolExecutor):
            job = executor.submit(_in_thread, partial(func, *args))
        else:
            job = executor.submit(func, *args)
        return self._watch(job, is_own_pool=executor is not self._threads)

    async def _make_subprocess_transport(self, *args: Any, **options: Any) -> Any:
        if not isinstance(asyncio.get_event_loop_policy(), asyncio.DefaultEventLoopPolicy):
            self._restore_policy()
        return await super()._make_subprocess_transport(*args, **options)  # type: ignore[misc]

    def _restore_policy(self) -> None:
        """Ray and some libraries install uvloop's, under which this loop cannot watch a subprocess."""
        asyncio.set_event_loop_policy(None)
        asyncio.set_event_loop(self)

    def _wrap_future(
        self, future: Future[T] | asyncio.Future[T], *, loop: asyncio.AbstractEventLoop | None = None
    ) -> asyncio.Future[T]:
        if isinstance(future, Future) and (loop or asyncio.get_event_loop()) is self:
            return self._watch(future, is_own_pool=True)
        return asyncio.futures.wrap_future(future, loop=loop)

    def _watch(self, job: Future[T], *, is_own_pool: bool) -> asyncio.Future[T]:
        result = asyncio.futures.wrap_future(job, loop=self)
        result.add_done_callback(lambda _: self._note_if_abandoned(job, is_own_pool))
        return result

    def _note_if_abandoned(self, job: Future[Any], is_own_pool: bool) -> None:
        if not job.done():
            self.abandoned[job] = Abandoned(time.monotonic(), is_own_pool)
            job.add_done_callback(self.abandoned.pop)

    def _run_until_done(self, task: asyncio.Task[Any]) -> None:
        task.add_done_callback(lambda _: self.stop())
        while not task.done():
            try:
                self.run_forever()
            except BaseException as error:
                end_if_fork(error)
                _on_escape_of(error)(error)

    def _shut_out_fork(self) -> None:
        """A fork that comes back to the loop ends before any other episode's turn. No public call jumps the queue."""
        end = partial(end_if_fork, SystemExit("a forked process came back to its parent's event loop"))
        self._ready.appendleft(asyncio.Handle(end, (), self))  # type: ignore[attr-defined]


def _in_thread(work: Callable[[], T]) -> T:
    try:
        result = work()
    except BaseException as error:
        end_if_fork(error)
        raise
    end_if_fork(None)
    return result


def _on_escape_of(error: BaseException) -> Callable[[BaseException], None]:
    """Only the traceback says which callback the loop was running."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is asyncio.Handle._run.__code__:
            on_escape: Callable[[BaseException], None] = frame.f_locals["self"]._context.get(ON_ESCAPE, _log_escape)
            return on_escape
    return _log_escape


def _log_escape(error: BaseException) -> None:
    log.error("code that belongs to no episode raised %s, and the worker plays on", describe(error))
