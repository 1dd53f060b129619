"""`episode-broker serve`."""

import argparse
from functools import partial

import uvloop

from broker.console.logs import start_logging
from broker.console.outlet import STDOUT, Outlet
from broker.service.reading import read_now
from broker.settings.reading import read_settings


def _announce(address: str) -> None:
    Outlet(STDOUT).write(f"listening on {address}")


def run(arguments: argparse.Namespace) -> None:
    from broker.service.server import serve  # here, so that the other commands start without it

    read = partial(read_settings, arguments)
    settings = read_now(read, "the config")
    start_logging(settings.options)
    uvloop.run(serve(settings, read, _announce))
