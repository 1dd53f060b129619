"""/mcp: an episode's tools over stateless streamable HTTP, under the token that its seed returned.

The official library answers requests. It fails with a 500 on some bodies, so it is given only those that are sound.
"""

import asyncio
import contextlib
import json
import re
from typing import Any

import orjson
from mcp import McpError, types
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from broker.client import Client, Episode
from broker.episodes import GYM_ROUTES, MAX_ARGUMENT_BYTES, EpisodeFailed, Output
from gym_facade.bodies import Refused, dumps
from gym_facade.connection import SCOPE_KEY
from gym_facade.cookie import read_cookie
from gym_facade.routes import TOKEN_HEADER, failure_output, idempotency_key

_TOKEN = re.compile(r"[0-9a-f]{32}")


class Mcp:
    def __init__(self, client: Client, name: str) -> None:
        self._client = client
        self._server: Server[Any, Any] = Server(name)
        # Not the decorators: they keep one cache of tools for all callers, and each episode has its own.
        self._server.request_handlers[types.ListToolsRequest] = self._list_tools
        self._server.request_handlers[types.CallToolRequest] = self._call_tool
        self._transport = StreamableHTTPSessionManager(
            self._server, json_response=True, stateless=True, max_request_body_size=MAX_ARGUMENT_BYTES
        )

    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._transport.run()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection, _ = scope[SCOPE_KEY]
        connection.handler = asyncio.current_task()  # so that a call whose caller has gone is withdrawn
        request = Request(scope, receive)
        try:
            body = await _read_request(request)
        except Refused as refused:
            error = {"code": types.INVALID_REQUEST, "message": str(refused)}
            response = JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, refused.status)
            # A model may call a tool named "mcp". Without its cookie the rollout would be masked, and escape its score.
            if cookie := read_cookie(request.headers.get("cookie", "").encode("latin-1")):
                name, _, value = cookie.header().rstrip().partition(b": ")
                response.raw_headers.append((name, value))
            return await response(scope, receive, send)
        if body is None:
            return await Response(status_code=202)(scope, receive, send)

        async def receive_again() -> Message:
            return {"type": "http.request", "body": body}

        await self._transport.handle_request(scope, receive_again, send)

    @property
    def _headers(self) -> Headers:
        headers: Headers = self._server.request_context.request.headers  # type: ignore[union-attr]
        return headers

    @property
    def _episode(self) -> Episode:
        return self._client.episode(self._headers[TOKEN_HEADER])

    async def _list_tools(self, _: types.ListToolsRequest) -> types.ServerResult:
        try:
            tools = await self._episode.tools()
        except EpisodeFailed as failed:
            message = failure_output(failed.failure, self._episode.id).text
            raise McpError(types.ErrorData(code=types.INTERNAL_ERROR, message=message)) from None
        listed = [types.Tool(name=t.name, description=t.description, inputSchema=dict(t.parameters)) for t in tools]
        return types.ServerResult(types.ListToolsResult(tools=listed))

    async def _call_tool(self, request: types.CallToolRequest) -> types.ServerResult:
        name, episode = request.params.name, self._episode
        try:
            arguments = json.dumps(request.params.arguments or {}).encode()
            key = idempotency_key(self._headers.get("idempotency-key", "").encode("latin-1"))
            step = None if name in GYM_ROUTES else await episode.step(name, arguments, key=key)
            output = step.output if step else Output.unknown_tool(name)
        except EpisodeFailed as failed:
            output = failure_output(failed.failure, episode.id)
        return types.ServerResult(_result(output))


async def _read_request(request: Request) -> bytes | None:
    """The body, or None for a notification or a response, which a stateless server has no use for."""
    if not _TOKEN.fullmatch(request.headers.get(TOKEN_HEADER, "")):
        raise Refused(401, f"send the {TOKEN_HEADER} header that /seed_session returned.")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_ARGUMENT_BYTES:
                raise Refused(413, Output.arguments_too_large().text)
        fields = orjson.loads(body)
        dumps(fields)  # refuses what is nested too deeply
        message = types.JSONRPCMessage.model_validate(fields).root
    except ClientDisconnect:
        raise asyncio.CancelledError from None
    except ValueError:
        raise Refused(400, "the body must be one JSON-RPC message, in valid JSON.") from None
    return bytes(body) if isinstance(message, types.JSONRPCRequest) else None


def _result(output: Output) -> types.CallToolResult:
    if output.blocks:
        with contextlib.suppress(ValueError):  # blocks that MCP does not allow are still described in the text
            return types.CallToolResult(content=orjson.loads(output.blocks), isError=output.is_error)
    return types.CallToolResult(content=[types.TextContent(type="text", text=output.text)], isError=output.is_error)
