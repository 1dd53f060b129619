"""`episode-broker warm`."""

import argparse
import asyncio

from broker.cli.rows import read_tasks
from broker.client.options import DialOptions
from broker.console.options import File, Positive, option, read_options
from broker.episodes import BrokerError


class WarmOptions(DialOptions):
    split: str = option("", "NAME", "warm every task of this split")
    rows: File | None = option(None, "FILE", "warm the task of each row in this JSON lines file")
    copies: Positive = option(1, "N", "episodes for each task")


def run(arguments: argparse.Namespace) -> None:
    options = read_options(WarmOptions, arguments)
    if not (options.split or options.rows):
        raise BrokerError("nothing is named to warm. Give --split or --rows.")
    tasks = list(read_tasks(options.rows)) if options.rows else []
    count = asyncio.run(options.admin().warm(arguments.bundle, split=options.split, tasks=tasks, copies=options.copies))
    print(f"warming {count} episodes, as slots allow")
