"""/mcp: an episode's tools over stateless streamable HTTP, under the token that its seed returned."""

import json
import re
from contextlib import AbstractAsyncContextManager
from typing import Any

import orjson
from mcp import McpError, types
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from broker.client import Client, Episode
from broker.episodes import MAX_ARGUMENT_BYTES, EpisodeFailed, Output
from gym_facade.routes import TOKEN_HEADER, failure_output, idempotency_key
from gym_facade.rows import RESERVED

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

    def running(self) -> AbstractAsyncContextManager[None]:
        return self._transport.run()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if _TOKEN.fullmatch(Headers(scope=scope).get(TOKEN_HEADER, "")):
            await self._transport.handle_request(scope, receive, send)
        else:
            detail = f"send the {TOKEN_HEADER} header that /seed_session returned."
            await JSONResponse({"detail": detail}, 401)(scope, receive, send)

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
            step = None if name in RESERVED else await episode.step(name, arguments, key=key)
            output = step.output if step else Output.unknown_tool(name)
        except EpisodeFailed as failed:
            output = failure_output(failed.failure, episode.id)
        content: Any = orjson.loads(output.blocks) if output.blocks else [{"type": "text", "text": output.text}]
        return types.ServerResult(types.CallToolResult(content=content, isError=output.is_error))
