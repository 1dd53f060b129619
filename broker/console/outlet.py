"""Lines to standard output or error from a server, which must outlive whatever is at the other end."""

import os
import select

STDOUT = 1
STDERR = 2
_PATIENCE = 1.0


class Outlet:
    """A line is dropped if the disk is full, the reader has gone, or the reader has stopped reading."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._patience = _PATIENCE
        self._is_mid_line = False

    def write(self, line: str) -> bool:
        """Returns whether all of it was written. After a drop it does not wait again until a line has got through."""
        start = "\n" if self._is_mid_line else ""
        is_written = self._write(f"{start}{line}\n".encode(errors="backslashreplace"))
        self._patience = _PATIENCE if is_written else 0
        return is_written

    def _write(self, data: bytes) -> bool:
        try:
            while data and self._is_writable():
                count = os.write(self._descriptor, data[: select.PIPE_BUF])  # a writable pipe takes this much at once
                data = data[count:]
                self._is_mid_line = bool(data)
        except OSError:
            return False
        return not data

    def _is_writable(self) -> bool:
        _, writable, _ = select.select([], [self._descriptor], [], self._patience)
        return bool(writable)
