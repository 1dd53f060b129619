"""A worker's standard streams. Its input is empty, and writing its output never fails, for it or for its children.

A worker outlives its broker, and so perhaps the reader of the output that they share. A `print` would then raise, and a
child that prints would die of SIGPIPE and be scored as a wrong answer. So the output goes through `relay.py`.
"""

import contextlib
import io
import os
import subprocess
import sys
from collections.abc import Iterator

from broker.workers.process import relay

_STDIN = 0
_STDOUT = 1
_STDERR = 2
_LAST_WORDS = 1.0
"""Seconds to wait for the relay at the end. It goes on for as long as a child of the worker's does."""


@contextlib.contextmanager
def safe_streams() -> Iterator[None]:
    _flush()
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), _STDIN)
    originals = {descriptor: os.dup(descriptor) for descriptor in (_STDOUT, _STDERR)}
    process = _start_relay(originals)
    sys.stdout = _without_a_lock(_STDOUT)
    sys.stderr = _without_a_lock(_STDERR)
    try:
        yield
    finally:
        _flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_LAST_WORDS)


def _start_relay(originals: dict[int, int]) -> subprocess.Popen[bytes]:
    """Streams that go to one place share one pipe, which keeps their lines in order."""
    groups = [[_STDOUT, _STDERR]] if os.path.sameopenfile(_STDOUT, _STDERR) else [[_STDOUT], [_STDERR]]
    pairs: list[int] = []
    for group in groups:
        read_end, write_end = os.pipe()
        pairs += [read_end, originals[group[0]]]
        for descriptor in group:
            os.dup2(write_end, descriptor)
        os.close(write_end)
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", relay.__file__, *map(str, pairs)],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        pass_fds=pairs,
        start_new_session=True,
    )
    for read_end in pairs[::2]:
        os.close(read_end)
    process.wait()  # it has forked, and the end of its output tells of the fork's end
    return process


def _without_a_lock(descriptor: int) -> io.TextIOWrapper:
    """A buffered stream has one. A child that is forked while another episode prints would wait for it for ever."""
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, errors="backslashreplace", line_buffering=True)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
