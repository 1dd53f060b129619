"""Starts a server in a new interpreter, to learn what it imports and whether its episodes can be kept apart.

Only a server's own Python code is given free ports. On a fixed port that anything else binds, episodes would reach one
another, so such a server is refused.
"""

import asyncio
import contextlib
import json
import socket
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil

from broker.episodes import BrokerError
from broker.fork.inside.plan import Plan
from broker.fork.inside.ports import SERVED
from broker.fork.process import TemplateProcess
from broker.fork.server import Server, ServerFailed

_START_TIMEOUT = 120.0
_SESSION_TIMEOUT = 30.0
_LOOK_INTERVAL = 1.0
_LONGEST_REPORT = 2**26
_FREE_PORTS = Path("/proc/sys/net/ipv4/ip_local_port_range")
_CLIENT = {"protocolVersion": "2025-03-26", "capabilities": {}, "clientInfo": {"name": "trial", "version": "0"}}
_FIRST_MESSAGES: tuple[dict[str, Any], ...] = (
    {"id": 1, "method": "initialize", "params": _CLIENT},
    {"method": "notifications/initialized"},
    {"id": 2, "method": "tools/list"},
)


class _Findings(NamedTuple):
    modules: dict[str, str]
    variables: dict[str, str]
    listeners: dict[int, str]
    """The program on each port."""


async def try_out(template: TemplateProcess, plan: Plan) -> Plan:
    """Returns the plan with what the trial found."""
    found = await _watch_a_trial(template)
    if len(found.listeners) > 1:
        again = await _watch_a_trial(template)
        recurring = found.listeners.keys() & again.listeners.keys()
        if recurring:
            raise _shared_port(min(recurring), found.listeners)
    return plan._replace(modules=found.modules, final_variables=found.variables)


async def _watch_a_trial(template: TemplateProcess) -> _Findings:
    """A server that has a child bind the served port is never heard from, so this looks at what listens meanwhile."""
    trial = asyncio.create_task(_run(template))
    try:
        while not trial.done():
            await asyncio.wait([trial], timeout=_LOOK_INTERVAL)
            await asyncio.to_thread(_listeners_below, template.pid)
        return trial.result()
    except ServerFailed as failure:
        raise BrokerError(f"{failure}. Fix the server or its Dockerfile.") from None
    except TimeoutError:
        raise BrokerError(
            f"the server's own process did not listen on port {SERVED} within {_START_TIMEOUT:.0f} s. "
            "Make it do so, or use Docker."
        ) from None
    finally:
        trial.cancel()
        await asyncio.gather(trial, return_exceptions=True)


async def _run(template: TemplateProcess) -> _Findings:
    server = Server(template)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with asyncio.timeout(_START_TIMEOUT):
            await server.start([theirs.fileno()])
            try:
                theirs.close()
                await _open_a_session(server.url)
                listeners = await asyncio.to_thread(_listeners_below, template.pid)
                report = await _ask(ours.dup())
                return _Findings(report["modules"], report["variables"], listeners)
            except (ConnectionError, asyncio.IncompleteReadError):
                raise ServerFailed(f"the server ended as it started: {server.last_output()}") from None
            finally:
                await server.stop()


def _listeners_below(pid: int) -> dict[int, str]:
    """Raises `BrokerError` for a port that the kernel would never have chosen."""
    processes = []
    listeners = {}
    with contextlib.suppress(psutil.Error):
        processes = psutil.Process(pid).children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            listening = [each for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
            listeners.update({each.laddr.port: process.name() for each in listening})
    lowest, highest = map(int, _FREE_PORTS.read_text().split())
    for port in listeners:
        if not lowest <= port <= highest:
            raise _shared_port(port, listeners)
    return listeners


def _shared_port(port: int, listeners: dict[int, str]) -> BrokerError:
    return BrokerError(
        f"the server has {listeners[port]} listen on port {port}, which its episodes would share. "
        "Listen from the server's own Python code or on a Unix socket, or use Docker."
    )


async def _open_a_session(url: str) -> None:
    """Only so that the server makes the imports that it leaves until its first requests. Any answer will do."""
    headers = {"Accept": "application/json, text/event-stream"}
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(_SESSION_TIMEOUT), aiohttp.ClientSession() as client:
            for message in _FIRST_MESSAGES:
                body = {"jsonrpc": "2.0", **message}
                async with client.post(f"{url}/mcp", json=body, headers=headers, allow_redirects=False) as reply:
                    await reply.read()
                if "Mcp-Session-Id" in reply.headers:
                    headers["Mcp-Session-Id"] = reply.headers["Mcp-Session-Id"]


async def _ask(trial: socket.socket) -> Any:
    reader, writer = await asyncio.open_connection(sock=trial, limit=_LONGEST_REPORT)
    with contextlib.closing(writer):
        writer.write(b"?")
        return json.loads(await reader.readuntil())
