"""The way out of an episode's network: pasta, which makes its calls for it from the host.

Each pasta takes about 20 MB, and most episodes never call out. So one is started at an episode's first packet, which
waits for it. An episode that then cannot be connected is ended, and never left to play without its network.
"""

import asyncio
import contextlib
import io
import itertools
import os
import re
import shutil
import socket
from collections.abc import Callable
from pathlib import Path

import psutil

from broker.console.logs import opening_log
from broker.console.options import is_loopback
from broker.episodes import BrokerError
from broker.sandbox.helper import until_ready
from broker.sandbox.linux import network
from broker.sandbox.options import SandboxOptions
from broker.sandbox.output import Output

_OR_NONE = "or pass --network none if episodes need no network"
_DEFAULT_ROUTE = re.compile(r"^\S+\t0{8}\t", re.MULTILINE)
_PASTA = (
    *("pasta", "--foreground", "--quiet", "--no-netns-quit", "--ipv4-only", f"--ns-ifname={network.INTERFACE}"),
    *(f"--address={network.ADDRESS}", f"--netmask={network.NETMASK}", f"--gateway={network.GATEWAY}"),
    f"--dns-forward={network.RESOLVER}",
    # Each of these is a way between the episode and the host's own ports.
    *("--no-map-gw", "--tcp-ports=none", "--udp-ports=none", "--tcp-ns=none", "--udp-ns=none"),
)


async def barred_addresses(options: SandboxOptions, broker_host: str) -> list[str] | None:
    """Those that no episode may call: this host's and the broker's, or None for all. Says what the host lacks."""
    if options.network == "none":
        return None
    if not os.access(network.TUN, os.R_OK | os.W_OK):
        raise BrokerError(f"episodes cannot call out, since {network.TUN} cannot be opened. Allow that, {_OR_NONE}.")
    if lack := _lack():
        opening_log.warning("an episode that calls out will be masked, since %s", lack)
    own = itertools.chain(*psutil.net_if_addrs().values())
    found = {each.address for each in own if each.family == socket.AF_INET}
    with contextlib.suppress(socket.gaierror):  # it has no address that an episode could call
        brokers = await asyncio.get_running_loop().getaddrinfo(broker_host, None, family=socket.AF_INET)
        found.update(str(address) for *_, (address, *_) in brokers)
    return sorted(address for address in found - {"0.0.0.0"} if not is_loopback(address))


def require_way_out(options: SandboxOptions) -> None:
    """For a model with a shell, which could otherwise get a mask whenever it liked."""
    if options.network != "none" and (lack := _lack()):
        raise BrokerError(f"episodes cannot call out, since {lack}")


class Uplink:
    def __init__(self, tap: io.FileIO, pid: int, on_failure: Callable[[str], None]) -> None:
        """`pid` is of a process in the episode's network."""
        self._tap = tap
        self._task = asyncio.create_task(self._serve(pid, on_failure))

    @property
    def is_used(self) -> bool:
        return self._tap.closed

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _serve(self, pid: int, on_failure: Callable[[str], None]) -> None:
        await until_ready(self._tap.fileno())
        self._tap.close()
        try:
            cause = _lack() or f"pasta ended ({await _run_pasta(pid)})."
        except OSError as error:
            cause = f"pasta cannot be started: {error}."
        on_failure(f"it called out, and {cause}")


def _lack() -> str:
    if not shutil.which(_PASTA[0]):
        return f"this host has no pasta. Install the package passt, {_OR_NONE}."
    if not _DEFAULT_ROUTE.search(Path("/proc/net/route").read_text()):
        return f"this host has no default route. Give it one, {_OR_NONE}."
    return ""


async def _run_pasta(pid: int) -> str:
    """Returns its last words."""
    with contextlib.closing(Output()) as output:
        with output.writing:
            process = await asyncio.create_subprocess_exec(
                *_PASTA,
                f"--runas={os.getuid()}:{os.getgid()}",
                str(pid),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output.writing,
                stderr=output.writing,
                start_new_session=True,
            )
        try:
            await process.wait()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        return output.tail()
