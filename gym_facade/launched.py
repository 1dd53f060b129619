"""The facade as Gym launches it. Exported folders call `main`, so it holds in every release.

The address and settings come from Gym's config, and nothing else of Gym's is imported: its middleware would cost
several times what a call does.
"""

import contextlib
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil
from tenacity import retry, retry_if_exception_type, wait_fixed

from broker.client import private_broker
from broker.console.process import run_command
from broker.console.text import printable
from broker.episodes import BrokerError
from gym_facade.export.own_broker import build_venv
from gym_facade.export.server_block import ServerBlock

_CONFIG = "NEMO_GYM_CONFIG_DICT"
_INSTANCE = "NEMO_GYM_CONFIG_PATH"
_WATCH_INTERVAL = 0.5


def main() -> None:
    run_command(_launch)


def _launch() -> None:
    from gym_facade.serve import serve

    # Gym stops its servers with SIGINT, and whatever a Ray actor starts inherits that signal as blocked.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    block = _read_block()
    launchers = _launchers()
    gym = launchers[-1]
    options = block.facade_options(f"{socket.gethostname()} {gym.pid} {gym.create_time()}")
    threading.Thread(target=_end_with, args=[launchers], daemon=True).start()
    venv = _brokers_venv(block)  # even in a dry run, which is how an image gets its environments
    if block.dry_run:
        return
    if block.broker_of:
        options = options.model_copy(update={"broker": _broker_of(*block.broker_of)})
    if not block.runs_own_broker:
        serve(options)
        return
    with _own_broker(block, options.bundle, venv) as address:
        print(f"{printable(block.instance)}: its own broker is at {address}", flush=True)
        serve(options.model_copy(update={"broker": address}))


def _read_block() -> ServerBlock:
    if _CONFIG not in os.environ or _INSTANCE not in os.environ:
        raise BrokerError("Gym launches this file. Run `gym env start --config FILE` with a file from configs/.")
    # The config holds the run's API keys, which environments would inherit through our own broker.
    block = ServerBlock(os.environ.pop(_CONFIG), os.environ[_INSTANCE])
    for warning in block.misspellings():
        print(f"warning: {printable(warning)}", file=sys.stderr)
    return block


@retry(retry=retry_if_exception_type(httpx.TransportError), wait=wait_fixed(_WATCH_INTERVAL))
def _broker_of(host: str, port: int) -> str:
    """That server may take minutes to build its broker's environment. If it fails, Gym ends us all."""
    answer = httpx.get(httpx.URL(scheme="http", host=host, port=port, path="/ready"), trust_env=False)
    return str(answer.json()["broker"])


def _brokers_venv(block: ServerBlock) -> Path | None:
    if block.broker_requirements is None:
        return None
    venv = Path(sys.prefix, "brokers", Path.cwd().name)  # by server, because several may share one environment
    build_venv(venv, block.broker_requirements, reuse=block.reuses_venvs)
    return venv


@contextlib.contextmanager
def _own_broker(block: ServerBlock, bundle: str, venv: Path | None) -> Iterator[str]:
    arguments = block.serve_arguments(bundle)
    run = f"{Path.cwd().name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(block.source_dir):
            address = stack.enter_context(private_broker(*arguments, venv=venv, keep_as=run))
        yield address


def _launchers() -> list[psutil.Process]:
    """Gym's process, after the shells through which it started ours."""
    chain = []
    for process in psutil.Process().parents():
        chain.append(process)
        if process.name() != "bash":
            break
    return chain or [psutil.Process()]


def _end_with(launchers: list[psutil.Process]) -> None:
    """Gym signals only the outermost shell, and nobody at all if it is killed itself."""
    with contextlib.suppress(psutil.NoSuchProcess):
        while all(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in launchers):
            time.sleep(_WATCH_INTERVAL)
    os.kill(os.getpid(), signal.SIGTERM)
