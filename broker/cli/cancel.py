"""`episode-broker cancel`."""

import argparse
import asyncio

from broker.client.options import DialOptions
from broker.console.options import read_options
from broker.console.text import printable
from broker.episodes import BrokerError


def add_arguments(command: argparse.ArgumentParser) -> None:
    # No setting, since a variable or a config that names a facade's job must not choose what is cancelled.
    what = command.add_mutually_exclusive_group(required=True)
    what.add_argument("episode", nargs="?", metavar="EPISODE", help="an episode's id, as `episodes` lists it")
    what.add_argument("--job", dest="cancelled_job", metavar="NAME", help="every open episode of this job")


def run(arguments: argparse.Namespace) -> None:
    client = read_options(DialOptions, arguments).admin()
    job = arguments.cancelled_job
    cancelled = asyncio.run(client.cancel(arguments.episode or "", job=job or ""))
    if job and not cancelled:
        raise BrokerError(printable(f'job "{job}" has no open episode. `episode-broker status` lists the jobs.'))
    print(f"cancelled {cancelled:,} episode{'s' * (cancelled != 1)}" if cancelled else "the episode had ended already")
