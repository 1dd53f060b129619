"""The launcher's end of a driver: starting it, talking to it without blocking, and seeing it off."""

import asyncio
import contextlib
import importlib.util
import logging
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import AsyncIterator

from broker.console.options import ENV_PREFIX, split_address
from broker.episodes import BrokerError
from broker.workers.ray import messages

_KNOCK_TIMEOUT = 5.0
_EXIT_TIMEOUT = 10.0
_RAY_SETTINGS = {
    # Ray would try an address that does not answer for ten minutes.
    "RAY_py_gcs_connect_timeout_s": "10",
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    # Both would put another working directory in the place of the bundle's copy.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",
}

log = logging.getLogger(__name__)


def check_address(address: str) -> None:
    if importlib.util.find_spec("ray") is None:
        raise BrokerError('--ray needs Ray, which is not installed. Install this package again with its "ray" extra.')
    if address != "auto":
        try:
            split_address(address)
        except ValueError:
            raise BrokerError(
                f'--ray is "{address}", but it must be "auto" or the HOST:PORT that `ray start --address` takes. '
                "Run the broker on one of the cluster's nodes."
            ) from None


class DriverLink:
    def __init__(self, address: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._address = address
        self._reader = reader
        self._writer = writer

    def order(self, order: messages.Order) -> None:
        if not self._writer.is_closing():
            self._writer.write(messages.encode(order))

    async def news(self) -> messages.News:
        """Raises `BrokerError` when the driver has ended."""
        try:
            (length,) = messages.LENGTH.unpack(await self._reader.readexactly(messages.LENGTH.size))
            news: messages.News = pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, OSError):
            raise BrokerError(
                f"the connection to Ray at {self._address} ended. "
                "Check `ray status`, or run with --log-level debug for Ray's own output."
            ) from None
        return news


@contextlib.asynccontextmanager
async def start_driver(address: str) -> AsyncIterator[DriverLink]:
    if address != "auto":
        await _knock(address)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
    output = sys.stderr if log.isEnabledFor(logging.DEBUG) else subprocess.DEVNULL
    ours, theirs = socket.socketpair()
    with ours, theirs:
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "broker.workers.ray.driver"],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                env=_RAY_SETTINGS | environment,
                start_new_session=True,
            )
        except OSError as error:
            raise BrokerError(f"cannot start Ray's driver: {error.strerror}. Check this host's limits.") from None
        mine = ours.dup()
    reader, writer = await asyncio.open_connection(sock=mine)
    try:
        yield DriverLink(address, reader, writer)
    finally:
        writer.transport.abort()
        await asyncio.to_thread(_see_off, process)


def _see_off(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_TIMEOUT)
    process.kill()
    process.wait()


async def _knock(address: str) -> None:
    """Ray is slow to give up on an address, and does not say why it did."""
    host, port = split_address(address)
    try:
        async with asyncio.timeout(_KNOCK_TIMEOUT):
            _, writer = await asyncio.open_connection(host, port)
    except (OSError, UnicodeError):
        raise BrokerError(
            f"no Ray cluster answers at {address}. Start one with `ray start --head`, or correct --ray."
        ) from None
    writer.close()
