"""The process that carries a worker's output to wherever that goes, and drops what is not taken.

Its arguments are descriptors in pairs: one to read, and one to write. It ends when every writer has. It is run as a
script, and imports little, so that it is quick and small.
"""

import contextlib
import os
import signal
import sys
import threading

_CHUNK = 1 << 16


def _copy(source: int, sink: int) -> None:
    while data := os.read(source, _CHUNK):
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(sink, data) :]


def _main() -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):  # a scheduler sends these to a whole job
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # so that a source which ends or waits for all its children does not find this one
        return
    descriptors = [int(argument) for argument in sys.argv[1:]]
    for pair in zip(descriptors[::2], descriptors[1::2], strict=True):
        threading.Thread(target=_copy, args=pair).start()


if __name__ == "__main__":
    _main()
