"""`episode-broker serve`."""

import argparse
from functools import partial

import uvloop

from broker.console.logs import start_logging
from broker.settings import read_settings


def _announce(address: str) -> None:
    print(f"listening on {address}", flush=True)


def run(arguments: argparse.Namespace) -> None:
    from broker.service.server import serve  # here, so that the other commands start without it

    settings = read_settings(arguments)
    start_logging(settings.options)
    uvloop.run(serve(settings, partial(read_settings, arguments), _announce))
