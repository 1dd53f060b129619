"""One WebSocket to an OpenEnv server, which is one episode.

It never reconnects: the server would hand a new socket a fresh episode, and that episode's reward would be wrong.
"""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any, Self

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import CloseCode

from broker import exact_json
from broker.episodes import MAX_ARGUMENT_BYTES, MAX_BODY_BYTES, MIB, EpisodeFailed, Kind, Output, Tool
from broker.sources.content import output_from_blocks
from broker.sources.protocol import BadArguments, SourceFull
from broker.sources.upstream import RELEASE_SECONDS, Upstream

# An `MCPEnvironment` that its server has closed gives this as a tool's own error.
_CLOSED = "MCP client is not available; environment is closed"
_LIST_TOOLS = b'{"type":"step","data":{"type":"list_tools"}}'


@dataclass(frozen=True, slots=True)
class Observation:
    fields: dict[str, Any]
    reward: float | None
    done: bool

    @property
    def metadata(self) -> dict[str, Any]:
        return self.fields.get("metadata") or {}

    def output(self) -> Output:
        """A tool call's answer. A tool that ran and failed is the policy's doing; one never reached is not."""
        tool = self.fields.get("tool_name")
        match self.fields.get("error"):
            case {"error_type": "transport_error", "message": said}:
                raise EpisodeFailed(Kind.ENVIRONMENT_ERROR, f'the tool "{tool}" failed: {said}')
            case {"error_type": "timeout", "message": said}:
                raise EpisodeFailed(
                    Kind.CALL_TIMEOUT,
                    f'the tool "{tool}" met a limit of the OpenEnv server, which --call-timeout does not raise: {said}',
                )
            case error if error:
                return Output(error["message"], is_error=True)
        match self.fields.get("result"):
            case {"content": list(blocks), **result} if all(isinstance(b, dict) and "type" in b for b in blocks):
                blocks = [{key: value for key, value in block.items() if value is not None} for block in blocks]
                return output_from_blocks(blocks, is_error=bool(result.get("is_error") or result.get("isError")))
            case str(text):
                return Output(text)
            case other:
                return Output("" if other is None else exact_json.dumps(other).decode())


class OpenEnvConnection:
    def __init__(self, socket: ClientConnection, server: str) -> None:
        self._socket = socket
        self._server = server
        self._reply_due = False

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
            if status in (429, 503):
                raise SourceFull(reason) from error
            raise EpisodeFailed(Kind.LOST if status >= 500 else Kind.DEPLOY_FAILED, reason) from error
        except (OSError, WebSocketException) as error:
            raise EpisodeFailed(Kind.LOST, f"the connection to {upstream.name} failed: {error}.") from error
        return cls(socket, upstream.name)

    async def reset(self, options: dict[str, Any]) -> Observation:
        return await self._exchange(exact_json.dumps({"type": "reset", "data": options}), Kind.DEPLOY_FAILED)

    async def list_tools(self) -> tuple[list[Tool], Observation]:
        seen = await self._exchange(_LIST_TOOLS, Kind.ENVIRONMENT_ERROR)
        listed = seen.fields.get("tools") or []
        return [Tool(tool["name"], tool["description"], tool["input_schema"]) for tool in listed], seen

    async def call(self, tool: str, arguments: dict[str, Any]) -> Observation:
        action = {"type": "call_tool", "tool_name": tool, "arguments": arguments}
        try:
            message = exact_json.dumps({"type": "step", "data": action})
        except ValueError as error:
            raise BadArguments(f"The arguments cannot be sent: {error}") from None
        if len(message) > MAX_ARGUMENT_BYTES:  # uvicorn would hang up, and the policy would escape its score
            raise BadArguments(f"The arguments are over {MAX_ARGUMENT_BYTES // MIB} MiB.")
        seen = await self._exchange(message, Kind.ENVIRONMENT_ERROR)
        match seen.fields.get("error"):
            case {"message": said} if said == _CLOSED:
                await self._raise_if_closed()
        return seen

    async def close(self) -> None:
        """Returns once the server has freed the session, which it does before it closes its end."""
        try:
            with contextlib.suppress(ConnectionClosed):
                await self._socket.send('{"type":"close"}')
                while True:
                    await self._socket.recv(decode=False)
        finally:
            self._socket.transport.abort()

    async def abandon(self) -> None:
        """`close`, for a start that failed or was cancelled, when no timeout of the worker's is left to end it."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RELEASE_SECONDS):
                await self.close()

    async def _raise_if_closed(self) -> None:
        """Asks in a way that holds none of the model's words, which a tool may repeat as its error."""
        _, seen = await self.list_tools()
        if seen.metadata.get("error") == _CLOSED:
            raise EpisodeFailed(
                Kind.LOST,
                f"{self._server} closed the environment in mid-episode. Raise its session_timeout, or remove it.",
            )

    async def _exchange(self, message: bytes, kind: Kind) -> Observation:
        if self._reply_due:  # replies carry no id, so the next one would be taken for this message's
            raise EpisodeFailed(Kind.UNCERTAIN_CALL, f"an earlier request to {self._server} was never answered.")
        self._reply_due = True
        # A full server says so and hangs up, perhaps before we send. What it said can still be read.
        with contextlib.suppress(ConnectionClosed):
            await self._socket.send(message, text=True)
        try:
            reply = exact_json.loads(await self._socket.recv(decode=False))
        except ConnectionClosed as closed:
            if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG:
                raise EpisodeFailed(Kind.TOO_LARGE, f"{self._server} sent too much: {closed}.") from closed
            raise EpisodeFailed(Kind.LOST, f"the connection to {self._server} dropped: {closed}.") from closed
        except ValueError:
            reply = None
        self._reply_due = False

        match reply:
            case {"type": "observation", "data": {"observation": dict(fields)} as data}:
                return Observation(fields, data.get("reward"), bool(data.get("done")))
            case {"type": "error", "data": {"code": "CAPACITY_REACHED"} as error}:
                raise SourceFull(error.get("message", ""))
            case {"type": "error", "data": {"code": "VALIDATION_ERROR"}} if message is _LIST_TOOLS:
                return Observation({}, None, False)  # the environment has an action type of its own, and no tools
            case {"type": "error", "data": {"code": code, "message": said}}:
                raise EpisodeFailed(kind, f"{self._server} reported {code}: {said}")
        raise EpisodeFailed(kind, f"{self._server} does not speak OpenEnv's protocol.")
