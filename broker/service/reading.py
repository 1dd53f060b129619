"""Reads what a config names without holding the event loop. Whatever goes wrong is a `BrokerError`."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from broker.console.text import describe
from broker.episodes import BrokerError

Result = TypeVar("Result")


def read_now(read: Callable[[], Result], what: str) -> Result:
    try:
        return read()
    except BrokerError:
        raise
    except OSError as error:
        raise BrokerError(f"cannot read {error.filename or what}: {error.strerror}. Check the path.") from None
    except Exception as error:
        raise BrokerError(f"cannot read {what}: {describe(error).rstrip('.')}.") from error


async def read_aside(read: Callable[[], Result], what: str, timeout: float) -> Result:
    """The thread is a daemon, since a read from a pipe or a lost mount may never return."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(read_now(read, what))
        except BrokerError as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(future), timeout)
    except TimeoutError:
        raise BrokerError(f"reading {what} took over {timeout:g} s. Check the path, and its disk.") from None
