"""Notices that a server has closed an idle session, as its `session_timeout` does.

The socket stays open, and the closed environment goes on taking steps, with rewards that may be wrong. Nothing that is
sent on the socket shows it, but the server's `/mcp` route no longer knows the session. Where that route cannot be
believed, sessions are kept from falling idle instead.
"""

import asyncio
import contextlib
import time

from broker.episodes import EpisodeFailed
from broker.parsing import exact_json
from broker.sources.openenv.connection import OpenEnvConnection

_SHORTEST_TIMEOUT = 1.0
"""Seconds. Asking counts as activity, so a session that was known this recently has not timed out."""
_SECOND_OPINIONS = 16
"""Asked at once, so that they take several connections, and reach more than one process if the server has more."""
_KNOWN = b"Method not found"
"""The route looks for the session first, and has no `ping`."""
_UNKNOWN = b"Unknown session_id"


class SessionWatch:
    """One for each server."""

    def __init__(self) -> None:
        self.is_reliable = True
        """Not once the route has missed a live session: several processes answer at the address, or none at /mcp."""

    async def watch(self, connection: OpenEnvConnection) -> "WatchedSession | None":
        connection.keep_alive(lambda: not self.is_reliable)
        if not self.is_reliable:
            return None
        match await connection.rpc("openenv/session/create"):  # on a socket, this only names its session
            case {"result": {"session_id": str(session_id)}}:
                session = WatchedSession(self, connection, session_id)
                if _KNOWN in await session.ask():
                    return session
        self.is_reliable = False
        return None


class WatchedSession:
    def __init__(self, watch: SessionWatch, connection: OpenEnvConnection, session_id: str) -> None:
        self._watch = watch
        self._connection = connection
        self._request = {"jsonrpc": "2.0", "id": 1, "method": "ping", "params": {"session_id": session_id}}
        self._asked_at = 0.0

    async def raise_if_closed(self) -> None:
        if time.monotonic() - self._asked_at < _SHORTEST_TIMEOUT:
            return
        if not (self._watch.is_reliable and await self.is_unknown()):
            return
        if all(await asyncio.gather(*(self.is_unknown() for _ in range(_SECOND_OPINIONS)))):
            raise self._connection.closed_by_server()
        self._watch.is_reliable = False

    async def is_unknown(self) -> bool:
        """Only the server's own word counts. The socket tells of a server that has gone."""
        return _UNKNOWN in await self.ask()

    async def ask(self) -> bytes:
        self._asked_at = time.monotonic()
        with contextlib.suppress(EpisodeFailed):
            reply = await self._connection.upstream.request("/mcp", exact_json.dumps(self._request))
            return reply.body
        return b""
