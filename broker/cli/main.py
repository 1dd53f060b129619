"""`episode-broker`. The subcommands take a while to import, so nothing here imports them before it must."""

import argparse
import signal
import sys


def build_parser() -> argparse.ArgumentParser:
    from broker.cli import commands

    return commands.build_parser()


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])  # a reload, which waits until it can be heard
    from broker.console.process import run_command

    arguments = build_parser().parse_args()
    run_command(lambda: arguments.run(arguments))
