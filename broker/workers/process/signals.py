"""A worker's signals. It handles SIGTERM and SIGINT, and its children handle both as any Python process does."""

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_DEFAULTS: dict[int, Callable[[int, FrameType | None], object] | signal.Handlers] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}


class StopSignals:
    """These are not the loop's own handlers, which hear of signals through a descriptor that every fork shares."""

    def __init__(self, on_terminate: Callable[[], None], on_interrupt: Callable[[], None]) -> None:
        self.has_heard = False
        self._loop = asyncio.get_running_loop()
        self._actions: dict[int, Callable[[], None]] = {signal.SIGTERM: on_terminate, signal.SIGINT: on_interrupt}
        self._forking = threading.local()
        os.register_at_fork(before=self._hold, after_in_parent=self._release, after_in_child=self._give_defaults)

    def install(self) -> None:
        for number in _DEFAULTS:
            signal.signal(number, self._handle)

    def uninstall(self) -> None:
        """For a process that goes on after its loop, where a signal would otherwise be lost."""
        for number, default in _DEFAULTS.items():
            signal.signal(number, default)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.has_heard = True
        self._loop.call_soon_threadsafe(self._actions[number])

    def _hold(self) -> None:
        """A signal that is sent to a child at once must wait until the child has its own handlers."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS)

    def _release(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _give_defaults(self) -> None:
        signal.set_wakeup_fd(-1)
        for number, default in _DEFAULTS.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, default)
        self._release()


def clear_inherited_signals() -> None:
    """Ray blocks SIGINT, which children would inherit. With SIGCHLD ignored, every child seems to exit with 0."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


@contextlib.contextmanager
def interrupt_after(seconds: float) -> Iterator[None]:
    """Raises `TimeoutError` in the main thread, even if that is blocked."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise TimeoutError

    earlier = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
