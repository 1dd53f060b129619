"""`episode-broker drain` and `episode-broker reload`."""

import argparse
import asyncio
from typing import Annotated

from pydantic import Field

from broker.client.options import DialOptions
from broker.console.options import option, read_options
from broker.console.text import printable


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
