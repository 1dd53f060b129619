"""What a process prints. It is read as it comes, so that the process does not wait, and only its end is kept."""

import asyncio
import os

_KEPT_BYTES = 4096
_QUOTED_LINES = 6
_PIPE_BYTES = 65536


class Output:
    def __init__(self) -> None:
        self._reading, writing = os.pipe()
        self.writing = os.fdopen(writing, "wb", buffering=0)
        """For the process. Whoever passes it on closes it."""
        self._kept = b""
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._reading, False)
        self._loop.add_reader(self._reading, self._read)

    def tail(self) -> str:
        """The last lines, as one."""
        self._read()
        lines = [line.strip() for line in self._kept.decode(errors="replace").splitlines() if line.strip(" ^~")]
        return " | ".join(lines[-_QUOTED_LINES:]) or "it printed nothing"

    def close(self) -> None:
        self._loop.remove_reader(self._reading)
        os.close(self._reading)

    def _read(self) -> None:
        try:
            printed = os.read(self._reading, _PIPE_BYTES)
        except BlockingIOError:
            return
        if printed:
            self._kept = (self._kept + printed)[-_KEPT_BYTES:]
        else:
            self._loop.remove_reader(self._reading)
