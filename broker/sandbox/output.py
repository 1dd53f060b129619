"""What a process prints. It is read as it comes, so that the process does not wait, and only its ends are kept."""

import asyncio
import os

from broker.console.text import left_out

_QUOTED_BYTES = 4096
_QUOTED_LINES = 6
_PIPE_BYTES = 65536
_PAUSE = 0.002
"""Seconds between reads of a flood, which would otherwise take the worker's whole core."""


class Output:
    def __init__(self, kept_bytes: int = _QUOTED_BYTES) -> None:
        """It keeps that many of its start, and of its end."""
        self._reading, writing = os.pipe()
        os.fchmod(writing, 0o666)  # any user of a sandbox may open /dev/stdout
        self.writing = os.fdopen(writing, "wb", buffering=0)
        """For the process. Whoever passes it on closes it."""
        self._start = b""
        self._end = b""
        self._size = 0
        self._paused: asyncio.TimerHandle | None = None
        self._kept_bytes = kept_bytes
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._reading, False)
        self._listen()

    def end(self) -> bytes:
        self._read()
        return self._end

    def take(self) -> str:
        """What has come since it was last taken, as text that says where some is left out."""
        end = self.end()
        unseen = self._size - len(self._start)
        gap = left_out(unseen - len(end)).encode() if unseen > len(end) else b""
        printed = self._start + gap + (end[-unseen:] if unseen else b"")
        self._start, self._end, self._size = b"", b"", 0
        return as_text(printed)

    def tail(self) -> str:
        """The last lines, as one."""
        lines = [line.strip() for line in self.end().decode(errors="replace").splitlines() if line.strip(" ^~")]
        return " | ".join(lines[-_QUOTED_LINES:]) or "it printed nothing"

    def close(self) -> None:
        self._stop_listening()
        os.close(self._reading)
        self.writing.close()

    def _listen(self) -> None:
        self._loop.add_reader(self._reading, self._read)

    def _stop_listening(self) -> None:
        self._loop.remove_reader(self._reading)
        if self._paused:
            self._paused.cancel()

    def _read(self) -> None:
        try:
            printed = os.read(self._reading, _PIPE_BYTES)
        except BlockingIOError:
            return
        self._start += printed[: self._kept_bytes - len(self._start)]
        self._end = (self._end + printed)[-self._kept_bytes :]
        self._size += len(printed)
        if not printed:
            self._stop_listening()
        elif self._size > _PIPE_BYTES:
            self._stop_listening()
            self._paused = self._loop.call_later(_PAUSE, self._listen)


def as_text(printed: bytes) -> str:
    return printed.decode(errors="replace").replace("\0", "\ufffd")
