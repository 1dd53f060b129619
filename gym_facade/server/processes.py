"""Runs an app under uvicorn, in one process or in several that share a port and a folder."""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from gym_facade.metrics import SHARED_FOLDER
from gym_facade.server.connection import KEEP_ALIVE, Connection

_BACKLOG = 65535
_STOP_TIMEOUT = 2
"""Seconds. Requests still open after it are hung up on, and Gym sends them to the facade that takes our place."""


def run_app(create_app: Callable[..., ASGIApp], sock: socket.socket, workers: int) -> None:
    """Where there are several processes, each gives `create_app` the same path, for a file that they may share."""
    if workers == 1:
        # uvicorn raises the signal again when it has stopped. As an exit, that lets our callers clean up.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        uvicorn.Server(server_config(create_app, workers)).run([sock])
        return
    with tempfile.TemporaryDirectory(prefix="gym-facade-") as folder:
        os.environ[SHARED_FOLDER] = folder
        Multiprocess(server_config(partial(_in_child, create_app, Path(folder, "shared")), workers), [sock]).run()


def server_config(create_app: Callable[[], ASGIApp], workers: int) -> uvicorn.Config:
    return uvicorn.Config(
        create_app,
        factory=True,
        workers=workers,
        loop="gym_facade.server.listener:ListenerLoop",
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


def _in_child(create_app: Callable[[Path], ASGIApp], shared: Path) -> ASGIApp:
    shared.parent.mkdir(0o700, exist_ok=True)  # a sibling may have seen the parent die already
    try:
        app = create_app(shared)
    except FileNotFoundError:
        if shared.parent.exists():
            raise
        sys.exit()  # or it saw that just now
    threading.Thread(target=_end_with_parent, args=[shared], daemon=True).start()
    return app


def _end_with_parent(shared: Path) -> None:
    """Gym gives a server one second before it kills it, and the server's other processes must not keep the port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        for path in (shared, *shared.parent.glob(f"*_{os.getpid()}.db")):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # the last one out removes it
            shared.parent.rmdir()
        os.kill(os.getpid(), signal.SIGTERM)
