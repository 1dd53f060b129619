"""Runs the facade: checks what can be checked, then serves in one process or several."""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import uvicorn
from uvicorn.supervisors import Multiprocess

from broker.client import BrokerAbsent, Client, Credentials
from broker.console.logs import start_logging
from broker.console.options import is_loopback
from broker.console.process import listen, prepare_to_serve
from broker.episodes import BrokerError, choose_bundle
from gym_facade.app import Facade
from gym_facade.bundle_choice import BundleChoice
from gym_facade.connection import KEEP_ALIVE, Connection
from gym_facade.descriptors import our_descriptors
from gym_facade.metrics import SHARED_FOLDER
from gym_facade.options import FacadeOptions
from gym_facade.readiness import bundles_in

_BACKLOG = 65535
_CHOICE = "bundle"
"""Its name in the folder that the processes share."""
_STOP_TIMEOUT = 2
"""Seconds. Requests still open after it are hung up on, and Gym sends them to the facade that takes our place."""

log = logging.getLogger(__name__)


def serve(options: FacadeOptions) -> None:
    start_logging(options)
    credentials = options.credentials()
    if not (options.insecure or is_loopback(options.host)):
        raise BrokerError(
            f"{options.host} is open to other hosts, and Gym's routes take no token. Use 127.0.0.1, or pass --insecure."
        )
    with listen(options.host, options.port, "--port") as socket, contextlib.ExitStack() as stack:
        bundle = asyncio.run(_check_broker(options, credentials))
        config = server_config(partial(_create_app, options, credentials, bundle), options.workers)
        print(f"listening on http://{options.host}:{socket.getsockname()[1]}", flush=True)
        if options.workers == 1:
            # uvicorn raises the signal again when it has stopped. As an exit, that lets our callers clean up.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            uvicorn.Server(config).run([socket])
        else:
            os.environ[SHARED_FOLDER] = stack.enter_context(tempfile.TemporaryDirectory(prefix="gym-facade-"))
            Multiprocess(config, [socket]).run()


def server_config(create_app: Callable[[], Facade], workers: int) -> uvicorn.Config:
    return uvicorn.Config(
        create_app,
        factory=True,
        workers=workers,
        loop="gym_facade.door:DoorLoop",
        http=Connection,
        ws="none",
        lifespan="on",
        backlog=_BACKLOG,
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=_STOP_TIMEOUT,
        timeout_worker_healthcheck=60,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
    )


def _create_app(options: FacadeOptions, credentials: Credentials, bundle: str) -> Facade:
    start_logging(options)  # again, for a process of its own
    has_siblings = options.workers > 1
    if has_siblings:
        os.makedirs(os.environ[SHARED_FOLDER], 0o700, exist_ok=True)  # one may have seen the parent die already
    choice = BundleChoice(bundle, Path(os.environ[SHARED_FOLDER], _CHOICE) if has_siblings else None)
    app = Facade(options, credentials, our_descriptors(), choice)
    if has_siblings:
        threading.Thread(target=_end_with_parent, daemon=True).start()
    prepare_to_serve()
    return app


def _end_with_parent() -> None:
    """Gym gives a server one second before it kills it, and the server's other processes must not keep the port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        folder = Path(os.environ[SHARED_FOLDER])
        for path in folder.glob(f"*_{os.getpid()}.db"):
            path.unlink()
        (folder / _CHOICE).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # the last one out removes it
            folder.rmdir()
        os.kill(os.getpid(), signal.SIGTERM)


async def _check_broker(options: FacadeOptions, credentials: Credentials) -> str:
    """Returns the bundle to play, or "" if only a broker that is away can tell."""
    try:
        status = await Client(options.broker, credentials=credentials).status()
    except BrokerAbsent as absent:
        log.warning("%s Requests will wait for it for %g s.", absent, options.broker_timeout)
        return options.bundle
    return choose_bundle(options.bundle, bundles_in(status))
