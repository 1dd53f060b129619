"""Starts a server in a new interpreter, to learn what it imports."""

import asyncio
import contextlib
import json
import socket
from typing import Any, NamedTuple

import aiohttp

from broker.episodes import BrokerError
from broker.sandbox.fork.server import ForkedServer
from broker.sandbox.helper import Helper
from broker.sandbox.server import PORT, ServerFailed

_START_TIMEOUT = 120.0
_SESSION_TIMEOUT = 30.0
_LONGEST_REPORT = 2**26
_CLIENT = {"protocolVersion": "2025-03-26", "capabilities": {}, "clientInfo": {"name": "trial", "version": "0"}}
_FIRST_MESSAGES: tuple[dict[str, Any], ...] = (
    {"id": 1, "method": "initialize", "params": _CLIENT},
    {"method": "notifications/initialized"},
    {"id": 2, "method": "tools/list"},
)


class Findings(NamedTuple):
    modules: dict[str, str]
    variables: dict[str, str]
    has_called_out: bool


async def try_out(template: Helper) -> Findings:
    try:
        async with asyncio.timeout(_START_TIMEOUT):
            return await _run(ForkedServer(template))
    except TimeoutError:
        raise BrokerError(
            f"the server did not listen on port {PORT} within {_START_TIMEOUT:.0f} s. Make it do so."
        ) from None
    except (ServerFailed, OSError) as failure:
        raise BrokerError(f"{str(failure).rstrip('.')}. Fix the server or its Dockerfile.") from None


async def _run(server: ForkedServer) -> Findings:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        await server.start([theirs.fileno()])
        try:
            theirs.close()
            await _open_a_session(server.url)
            report = await _ask(ours.dup())
            return Findings(report["modules"], report["variables"], server.has_called_out)
        except (ConnectionError, asyncio.IncompleteReadError):
            raise ServerFailed(f"as it started, the server ended: {server.last_output()}") from None
        finally:
            await server.stop()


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
