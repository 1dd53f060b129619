"""The process behind `broker.client.private_broker`: a broker that ends when its standard input does.

Its arguments are a temporary folder, the name to keep its state under (empty for none), the address that it had before
a crash (empty at first), and those of `serve`. The temporary folder outlives a crash, for the next broker, and goes
when the input ends.
"""

import os
import select
import shutil
import signal
import sys
import threading
from pathlib import Path

from broker.cli import kept_runs, serve
from broker.cli.main import build_parser
from broker.console.process import run_command
from broker.console.text import printable
from broker.episodes import BrokerError
from broker.settings.reading import read_settings
from broker.workers.scratch import Scratch


def _main() -> None:
    temporary, run, earlier_address, *arguments = sys.argv[1:]
    kept = kept_runs.folder_of(run) if run else None
    try:
        _hear_interrupts()
        if not _input_has_ended(0):
            threading.Thread(target=_interrupt_at_end_of_input, daemon=True).start()
            _serve(Path(temporary), kept, earlier_address, arguments)
    except BrokerError as error:
        if earlier_address:
            raise
        print(printable(str(error)))  # where the owner waits for the address
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if _input_has_ended(0):
            _reap_workers(kept if kept and os.path.isdir(kept) else Path(temporary))
            shutil.rmtree(temporary, ignore_errors=True)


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


def _serve(temporary: Path, kept: Path | None, earlier_address: str, arguments: list[str]) -> None:
    parsed = build_parser().parse_args(["serve", "--listen=127.0.0.1:0", *arguments])
    parsed.listen = earlier_address or parsed.listen
    options = read_settings(parsed).options
    if options.state_dir is None:
        if kept and options.journal and not earlier_address:
            _create(kept)
        if kept and os.path.isdir(kept):
            threading.Thread(target=kept_runs.tend, args=[kept], daemon=True).start()
            parsed.state_dir = str(kept)
        else:
            parsed.state_dir = str(temporary)
    serve.run(parsed)


def _create(kept: Path) -> None:
    try:
        kept_runs.create(kept)
        note = f"its journal is kept in {kept}"
    except OSError as error:
        note = f"warning: its journal cannot be kept in {kept.parent}: {error.strerror}. Give `serve` a state_dir."
    print(printable(note), file=sys.stderr, flush=True)


def _reap_workers(state: Path) -> None:
    for scratch in Scratch.all_in(state / "workers"):  # a crashed broker's, if none has taken them over since
        scratch.reap()


if __name__ == "__main__":
    run_command(_main)
