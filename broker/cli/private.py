"""The process behind `broker.client.private_broker`: a broker that ends when its standard input does."""

import os
import signal
import sys
import threading

from broker.cli import serve
from broker.cli.main import build_parser
from broker.console.process import run_command
from broker.console.text import printable
from broker.episodes import BrokerError


def _end_with_input() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGINT)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    threading.Thread(target=_end_with_input, daemon=True).start()
    try:
        serve.run(build_parser().parse_args(["serve", *sys.argv[1:]]))
    except BrokerError as error:
        print(printable(str(error)))


if __name__ == "__main__":
    run_command(_serve)
