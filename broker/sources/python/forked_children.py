"""A process that a source forks is the source's own. It has none of the worker's habits, and never plays the worker.

It inherits the worker's memory, descriptors and call stack. So one that leaves the source's code, as `sys.exit` makes
it do, would go on to tear down its parent's episode and answer on its parent's stream. It is ended there instead.
"""

import concurrent.futures.thread
import contextlib
import os
import sys
import traceback

_is_fork = False


def watch_for_forks() -> None:
    os.register_at_fork(after_in_child=_become_fork)


def end_if_fork(error: BaseException | None) -> None:
    """Call where a source's code has returned or raised. A fork ends as Python does when its script has done so."""
    if not _is_fork:
        return
    status = 1
    try:
        status = _exit_status(error)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
    finally:
        os._exit(status)


def _become_fork() -> None:
    global _is_fork
    _is_fork = True
    # Before Python 3.12.8, a child of a pool's thread tries to join that thread as it exits, and so exits with 1.
    concurrent.futures.thread._threads_queues.clear()  # type: ignore[attr-defined]


def _exit_status(error: BaseException | None) -> int:
    match error:
        case None | SystemExit(code=None):
            return 0
        case SystemExit(code=int(status)):
            return status & 0xFF
        case SystemExit(code=message):
            print(message, file=sys.stderr)
        case _:
            traceback.print_exception(error)
    return 1
