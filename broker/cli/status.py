"""`episode-broker status`."""

import argparse
import asyncio
import json

from broker.client.options import DialOptions
from broker_console.options import JsonOptions, option, read_options


class StatusOptions(JsonOptions, DialOptions):
    watch: bool = option(False, "", "keep it up to date")


def run(arguments: argparse.Namespace) -> None:
    options = read_options(StatusOptions, arguments)
    print(json.dumps(asyncio.run(options.admin().status()), indent=2))
