"""One WebSocket to an OpenEnv server, which is one episode.

It never reconnects: the server would hand a new socket a fresh episode, and that episode's reward would be wrong.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, Self

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import CloseCode

from broker.episodes import MAX_ARGUMENT_BYTES, MAX_BODY_BYTES, MIB, EpisodeFailed, Kind, Tool
from broker.parsing import exact_json
from broker.sources.forwarding.upstream import RELEASE_SECONDS, Upstream
from broker.sources.openenv.actions import LIST_TOOLS
from broker.sources.openenv.observation import Observation
from broker.sources.protocol import BadArguments, SourceFull

INVALID = "VALIDATION_ERROR"
SESSION_ENDED = "SESSION_ERROR"

_PING_SECONDS = 10
"""Well within any `session_timeout` that a model could meet, and seldom enough for thousands of sessions."""


class ServerError(EpisodeFailed):
    """The server answered with an `error` message."""

    def __init__(self, kind: Kind, server: str, error: dict[str, Any]) -> None:
        self.code: str = error["code"]
        self.findings: list[dict[str, Any]] = error.get("errors") or []
        """What pydantic found, if the code is `INVALID`."""
        self.said: str = "; ".join(map(_described, self.findings)) or error["message"]
        super().__init__(kind, f"{server} reported {self.code}: {self.said}")


class MessageTooLarge(EpisodeFailed):
    """The server hung up on a message of ours, for its size."""


class OpenEnvConnection:
    def __init__(self, socket: ClientConnection, upstream: Upstream) -> None:
        self.upstream = upstream
        self._socket = socket
        self._server = upstream.name
        self._reply_due = False
        self._exchanging = asyncio.Lock()
        self._pinger: asyncio.Task[None] | None = None
        self._kind = Kind.DEPLOY_FAILED
        """Of a failure at this stage."""

    @classmethod
    async def dial(cls, upstream: Upstream) -> Self:
        try:
            socket = await connect(
                f"ws{upstream.url.removeprefix('http')}/ws",
                proxy=None,
                compression=None,
                max_size=MAX_BODY_BYTES,  # a tool's text arrives up to three times over, and escaped
                # An environment may block its server's loop for minutes. Pings still go out, so TCP finds a dead host.
                open_timeout=None,
                ping_timeout=None,
            )
        except InvalidStatus as error:
            status = error.response.status_code
            reason = f"{upstream.name}/ws answered HTTP {status}."
            if status in (403, 404):
                reason += " An environment that is served over plain HTTP alone has no sessions, and cannot be played."
            if status in (429, 503):
                raise SourceFull(reason) from error
            raise EpisodeFailed(Kind.LOST if status >= 500 else Kind.DEPLOY_FAILED, reason) from error
        except (OSError, WebSocketException) as error:
            raise EpisodeFailed(Kind.LOST, f"the connection to {upstream.name} failed: {error}.") from error
        return cls(socket, upstream)

    async def reset(self, options: dict[str, Any]) -> Observation:
        seen = await self._observe(exact_json.dumps({"type": "reset", "data": options}))
        self._kind = Kind.ENVIRONMENT_ERROR
        return seen

    async def step(self, action: dict[str, Any]) -> Observation:
        return await self._observe(_message("step", action))

    async def rpc(self, method: str, **params: Any) -> dict[str, Any]:
        """An `mcp` message, which is no step and earns no reward. The answer has a `result` or an `error`."""
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        try:
            return await self._exchange(_message("mcp", request), "mcp")
        except ServerError as error:
            if error.code != "UNKNOWN_TYPE":  # from a server that is older than MCP messages
                raise
            return {"error": {"message": error.said}}

    async def list_tools_by_step(self) -> tuple[list[Tool], Observation]:
        """Only for an environment whose actions are MCP's. The observation says why there are none."""
        seen = await self.step({"type": LIST_TOOLS})
        return _tools_in(seen.fields), seen

    async def list_tools_by_rpc(self) -> tuple[list[Tool], Observation]:
        answer = await self.rpc("tools/list")
        why = answer.get("error", {}).get("message")
        return _tools_in(answer.get("result") or {}), Observation({"metadata": {"error": why}})

    def keep_alive(self, is_needed: Callable[[], bool]) -> None:
        """Until it is closed, gives the server no cause to take the session for idle. A ping is no step."""

        async def ping() -> None:
            with contextlib.suppress(EpisodeFailed):  # the next call meets the same
                while True:
                    await asyncio.sleep(_PING_SECONDS)
                    if is_needed():
                        await self.rpc("ping")

        self._pinger = asyncio.create_task(ping())

    def closed_by_server(self) -> EpisodeFailed:
        reason = f"{self._server} closed the environment in mid-episode. Raise its session_timeout, or remove it."
        return EpisodeFailed(Kind.LOST, reason)

    async def close(self) -> None:
        """Returns once the server has freed the session, which it does before it closes its end."""
        try:
            if self._pinger:
                self._pinger.cancel()
                await asyncio.wait([self._pinger])
            with contextlib.suppress(ConnectionClosed):
                await self._socket.send('{"type":"close"}')
            with contextlib.suppress(ConnectionClosed):
                while True:
                    await self._socket.recv(decode=False)
        finally:
            self._socket.transport.abort()

    async def abandon(self) -> None:
        """`close`, for a start that failed or was cancelled, when no timeout of the worker's is left to end it."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RELEASE_SECONDS):
                await self.close()

    async def _observe(self, message: bytes) -> Observation:
        match await self._exchange(message, "observation"):
            case {"observation": dict(fields)} as data:
                return Observation(fields, data.get("reward"), bool(data.get("done")))
        raise self._not_openenv()

    async def _exchange(self, message: bytes, expected: str) -> dict[str, Any]:
        async with self._exchanging:
            reply = await self._ask(message)
        match reply:
            case {"type": answered, "data": dict(data)} if answered == expected:
                return data
            case {"type": "error", "data": {"code": "CAPACITY_REACHED"} as error}:
                raise SourceFull(error.get("message", ""))
            case {"type": "error", "data": {"code": _, "message": _} as error}:
                raise ServerError(self._kind, self._server, error)
        raise self._not_openenv()

    async def _ask(self, message: bytes) -> Any:
        if self._reply_due:  # replies carry no id, so the next one would be taken for this message's
            raise EpisodeFailed(Kind.UNCERTAIN_CALL, f"an earlier request to {self._server} was never answered.")
        self._reply_due = True
        # A full server says so and hangs up, perhaps before we send. What it said can still be read.
        with contextlib.suppress(ConnectionClosed):
            await self._socket.send(message, text=True)
        try:
            reply = await self._socket.recv(decode=False)
        except ConnectionClosed as closed:
            self._reply_due = False
            raise self._dropped(closed) from closed
        self._reply_due = False
        try:
            return exact_json.loads(reply)
        except ValueError:
            return None

    def _dropped(self, closed: ConnectionClosed) -> EpisodeFailed:
        theirs = closed.rcvd if closed.sent is None or closed.rcvd_then_sent else None
        if theirs and theirs.code == CloseCode.MESSAGE_TOO_BIG:
            return MessageTooLarge(
                Kind.TOO_LARGE, f"{self._server} takes no message this large ({theirs}). Raise its --ws-max-size."
            )
        if theirs and "ping timeout" in theirs.reason:
            return EpisodeFailed(
                Kind.LOST,
                f"{self._server} hung up for a late answer to its ping, as when an environment blocks its event loop. "
                "Raise its --ws-ping-timeout.",
            )
        if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG:
            return EpisodeFailed(Kind.TOO_LARGE, f"{self._server} answered with over {MAX_BODY_BYTES // MIB} MiB.")
        return EpisodeFailed(Kind.LOST, f"the connection to {self._server} dropped: {closed}.")

    def _not_openenv(self) -> EpisodeFailed:
        return EpisodeFailed(self._kind, f"{self._server} does not speak OpenEnv's protocol.")


def tool_call(tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """As an action."""
    return {"type": "call_tool", "tool_name": tool, "arguments": arguments}


def _message(kind: str, data: dict[str, Any]) -> bytes:
    try:
        message = exact_json.dumps({"type": kind, "data": data})
    except ValueError as error:
        raise BadArguments(f"The arguments cannot be sent: {error}") from None
    if len(message) > MAX_ARGUMENT_BYTES:  # uvicorn would hang up
        raise BadArguments(f"The arguments are over {MAX_ARGUMENT_BYTES // MIB} MiB.")
    return message


def _tools_in(listing: dict[str, Any]) -> list[Tool]:
    return [tool for tool in map(Tool.described_by, listing.get("tools") or ()) if tool]


def _described(finding: dict[str, Any]) -> str:
    place = ".".join(map(str, finding.get("loc", ())))
    return f"{place}: {finding.get('msg')}" if place else str(finding.get("msg"))
