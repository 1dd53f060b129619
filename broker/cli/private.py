"""The process behind `broker.client.private_broker`: a broker that ends when its standard input does.

Its arguments are a temporary folder, the address that it had before a crash (empty at first), and those of `serve`.
The folder outlives a crash, for the next broker, and goes when the input ends.
"""

import os
import select
import shutil
import signal
import sys
import threading
from pathlib import Path

from broker.cli import serve
from broker.cli.main import build_parser
from broker.console.process import run_command
from broker.console.text import printable
from broker.episodes import BrokerError
from broker.settings import read_settings
from broker.workers.scratch import Scratch


def _main() -> None:
    folder, earlier_address, *arguments = sys.argv[1:]
    try:
        _hear_interrupts()
        if not _input_has_ended(0):
            threading.Thread(target=_interrupt_at_end_of_input, daemon=True).start()
            _serve(Path(folder), earlier_address, arguments)
    except BrokerError as error:
        if earlier_address:
            raise
        print(printable(str(error)))  # where the owner waits for the address
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if _input_has_ended(0):
            _remove(Path(folder))


def _hear_interrupts() -> None:
    """A background job inherits SIGINT as ignored, and whatever Ray starts inherits it as blocked."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _input_has_ended(timeout: float | None) -> bool:
    """The owner writes nothing, so the input is readable only at its end."""
    readable, _, _ = select.select([sys.stdin], [], [], timeout)
    return bool(readable)


def _interrupt_at_end_of_input() -> None:
    _input_has_ended(None)
    os.kill(os.getpid(), signal.SIGINT)


def _serve(folder: Path, earlier_address: str, arguments: list[str]) -> None:
    parsed = build_parser().parse_args(["serve", "--listen=127.0.0.1:0", *arguments])
    parsed.listen = earlier_address or parsed.listen
    if read_settings(parsed).options.state_dir is None:
        parsed.state_dir = str(folder)
    serve.run(parsed)


def _remove(folder: Path) -> None:
    for scratch in Scratch.all_in(folder / "workers"):  # a crashed broker's, if none has taken them over since
        scratch.reap()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    run_command(_main)
