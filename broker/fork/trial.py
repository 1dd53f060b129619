"""Starts a server once, in a new interpreter, to learn what it imports and whether it can run here at all."""

import asyncio
import contextlib
import json
import socket
from typing import Any

import aiohttp

from broker.episodes import BrokerError
from broker.fork.inside.plan import Plan
from broker.fork.inside.ports import SERVED
from broker.fork.process import TemplateProcess
from broker.fork.server import Server, ServerFailed

_START_TIMEOUT = 120.0
_SESSION_TIMEOUT = 5.0
_CLIENT = {"protocolVersion": "2025-03-26", "capabilities": {}, "clientInfo": {"name": "trial", "version": "0"}}
_FIRST_MESSAGES: tuple[dict[str, Any], ...] = (
    {"id": 1, "method": "initialize", "params": _CLIENT},
    {"method": "notifications/initialized"},
    {"id": 2, "method": "tools/list"},
)


async def try_out(template: TemplateProcess, plan: Plan) -> Plan:
    """Returns the plan with what the trial found."""
    server = Server(template)
    ours, theirs = socket.socketpair()
    with ours:
        ours.setblocking(False)
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                with theirs:
                    await server.start([theirs.fileno()])
                await _open_a_session(server.url)
                report = await _ask(ours)
        except ServerFailed as failure:
            raise BrokerError(f"{failure}. Fix the server or its Dockerfile.") from None
        except TimeoutError:
            raise BrokerError(
                f"the server's own process did not listen on port {SERVED} in {_START_TIMEOUT:.0f} s. Make it do so."
            ) from None
        finally:
            await server.stop()
    return plan._replace(modules=report["modules"], final_variables=report["variables"])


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
    loop = asyncio.get_running_loop()
    report = b""
    with contextlib.suppress(ConnectionError):
        await loop.sock_sendall(trial, b"?")
        while not report.endswith(b"\n"):
            piece = await loop.sock_recv(trial, 65536)
            if not piece:
                break
            report += piece
    if not report.endswith(b"\n"):
        raise ServerFailed("the server ended as soon as it had listened")
    return json.loads(report)
