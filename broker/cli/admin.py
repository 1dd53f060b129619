"""The commands that tell a broker to do one thing: `warm`, `cancel`, `drain` and `reload`."""

import argparse
import asyncio
from typing import Annotated

from pydantic import Field

from broker.cli.rows import read_tasks
from broker.client.options import DialOptions
from broker.console.options import File, Positive, option, read_options
from broker.console.text import counted, printable
from broker.episodes import BrokerError


class WarmOptions(DialOptions):
    split: str = option("", "NAME", "warm every task of this split")
    rows: File | None = option(None, "FILE", "warm the task of each row in this JSON lines file")
    copies: Positive = option(1, "N", "episodes for each task")


def warm(arguments: argparse.Namespace) -> None:
    options = read_options(WarmOptions, arguments)
    if not (options.split or options.rows):
        raise BrokerError("nothing is named to warm. Give --split or --rows.")
    tasks = list(read_tasks(options.rows)) if options.rows else []
    count = asyncio.run(options.admin().warm(arguments.bundle, split=options.split, tasks=tasks, copies=options.copies))
    print(f"warming {count} episodes, as slots allow")


def add_cancel_arguments(command: argparse.ArgumentParser) -> None:
    # No setting, since a variable or a config that names a facade's job must not choose what is cancelled.
    what = command.add_mutually_exclusive_group(required=True)
    what.add_argument("episode", nargs="?", metavar="EPISODE", help="an episode's id, as `episodes` lists it")
    what.add_argument("--job", dest="cancelled_job", metavar="NAME", help="every open episode of this job")


def cancel(arguments: argparse.Namespace) -> None:
    client = read_options(DialOptions, arguments).admin()
    job = arguments.cancelled_job
    cancelled = asyncio.run(client.cancel(arguments.episode or "", job=job or ""))
    if job and not cancelled:
        raise BrokerError(printable(f'job "{job}" has no open episode. `episode-broker status` lists the jobs.'))
    print(f"cancelled {counted(cancelled, 'episode')}" if cancelled else "the episode had ended already")


class DrainOptions(DialOptions):
    timeout: Annotated[float, Field(ge=0)] | None = option(
        None, "S", "how long open episodes get (default: the broker's drain-timeout)"
    )


def drain(arguments: argparse.Namespace) -> None:
    options = read_options(DrainOptions, arguments)
    still_open = asyncio.run(options.admin().drain(options.timeout))
    print(f"draining, with {still_open} episodes open")


def reload(arguments: argparse.Namespace) -> None:
    options = read_options(DialOptions, arguments)
    changes = asyncio.run(options.admin().reload())
    print("reloaded" if changes else "reloaded: nothing has changed")
    for line in changes:
        print(printable(line))
