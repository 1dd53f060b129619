"""Starts the facade, once what can be checked has been."""

import asyncio
import logging
from functools import partial
from pathlib import Path

from broker.client import BrokerAbsent, Client, Credentials
from broker.console.logs import start_logging
from broker.console.process import listen, prepare_to_serve
from broker.episodes import choose_bundle
from gym_facade.app import Facade
from gym_facade.options import FacadeOptions
from gym_facade.readiness import BundleChoice, choices_in
from gym_facade.server.descriptors import our_descriptors
from gym_facade.server.processes import run_app

log = logging.getLogger(__name__)


def serve(options: FacadeOptions) -> None:
    start_logging(options)
    credentials = options.credentials()
    with listen(options.host, options.port, "--port") as socket:
        bundle = asyncio.run(_check_broker(options, credentials))
        print(f"listening on http://{options.host}:{socket.getsockname()[1]}", flush=True)
        run_app(partial(_create_app, options, credentials, bundle), socket, options.workers)


def _create_app(options: FacadeOptions, credentials: Credentials, bundle: str, shared: Path | None = None) -> Facade:
    start_logging(options)  # again, for a process of its own
    app = Facade(options, credentials, our_descriptors(), BundleChoice(bundle, shared))
    prepare_to_serve()
    return app


async def _check_broker(options: FacadeOptions, credentials: Credentials) -> str:
    """Returns the bundle to play, or "" if only a broker that is away can tell."""
    try:
        status = await Client(options.broker, credentials=credentials).status()
    except BrokerAbsent as absent:
        log.warning("%s Requests will wait for it for %g s.", absent, options.broker_timeout)
        return options.bundle
    return choose_bundle(options.bundle, choices_in(status, options.bundle))
