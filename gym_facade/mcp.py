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
from mcp.server.streamable_http import StreamableHTTPServerTransport
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from broker.client import Client, Episode
from broker.episodes import MAX_ARGUMENT_BYTES, EpisodeFailed, Output, Tool
from gym_facade.bodies import BadRequest, dumps
from gym_facade.metrics import Metrics
from gym_facade.options import FacadeOptions
from gym_facade.posts import read_body, read_head, reply
from gym_facade.replies import TOKEN_HEADER, failure_output, mcp_server_name
from gym_facade.server.connection import unheard_reply

_TOKEN = re.compile(r"[0-9a-f]{32}")
_METHODS = ("initialize", "ping", "tools/list", "tools/call")


class Mcp:
    """An ASGI app."""

    def __init__(self, client: Client, options: FacadeOptions, metrics: Metrics) -> None:
        self._client = client
        self._requests = metrics.requests["mcp"]
        self._server: Server[Any, Any] = Server(mcp_server_name(options))
        # Not the decorators: they keep one cache of tools for all callers, and each episode has its own.
        self._server.request_handlers[types.ListToolsRequest] = self._list_tools
        self._server.request_handlers[types.CallToolRequest] = self._call_tool
        self._initialization = self._server.create_initialization_options()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._requests.inc()
        head = read_head(scope)
        answer: ASGIApp
        try:
            _check_token(scope)
            body = await read_body(receive, head, MAX_ARGUMENT_BYTES)
            request = _request_in(body)
            if request is None:
                answer = Response(status_code=202)
            elif request.method in _METHODS:
                answer = self._ask_library
                receive = _receiving(body)
            else:  # the library would blame the parameters of a method that it does not know
                problem = f"there is no such method. There are: {', '.join(_METHODS)}."
                answer = reply(_error(request.id, types.METHOD_NOT_FOUND, problem), head.cookie)
        except ClientDisconnect:
            answer = unheard_reply()
        except BadRequest as bad:
            # A model may call a tool named "mcp". Without its cookie the rollout would be masked, and escape its score.
            answer = reply(_error(None, types.INVALID_REQUEST, str(bad)), head.cookie, bad.status)
        await answer(scope, receive, send)

    async def _ask_library(self, scope: Scope, receive: Receive, send: Send) -> None:
        """In tasks that end with this one, so that a call whose caller has gone is withdrawn.

        The library's session manager would run them as its own, and some versions leave them running.
        """
        transport = StreamableHTTPServerTransport(mcp_session_id=None, is_json_response_enabled=True)
        async with transport.connect() as (reader, writer), asyncio.TaskGroup() as group:
            group.create_task(self._server.run(reader, writer, self._initialization, stateless=True))
            await transport.handle_request(scope, receive, send)
            await transport.terminate()

    @property
    def _request(self) -> Request:
        """The one that the library is handling in this task."""
        request = self._server.request_context.request
        assert isinstance(request, Request)
        return request

    @property
    def _episode(self) -> Episode:
        return self._client.episode(self._request.headers[TOKEN_HEADER])

    async def _list_tools(self, _: types.ListToolsRequest) -> types.ServerResult:
        episode = self._episode
        try:
            tools = await episode.tools()
        except EpisodeFailed as failed:
            message = failure_output(failed.failure, episode.id).text
            raise McpError(types.ErrorData(code=types.INTERNAL_ERROR, message=message)) from None
        return types.ServerResult(types.ListToolsResult(tools=[_listed(tool) for tool in tools]))

    async def _call_tool(self, call: types.CallToolRequest) -> types.ServerResult:
        output = await self._output_of(call.params.name, call.params.arguments or {})
        return types.ServerResult(_result(output))

    async def _output_of(self, tool: str, arguments: dict[str, Any]) -> Output:
        episode = self._episode
        key = read_head(self._request.scope).idempotency_key
        try:
            step = await episode.step(tool, json.dumps(arguments).encode(), key=key)
        except EpisodeFailed as failed:
            return failure_output(failed.failure, episode.id)
        return step.output


def _check_token(scope: Scope) -> None:
    if not _TOKEN.fullmatch(Headers(scope=scope).get(TOKEN_HEADER, "")):
        raise BadRequest(401, f"send the {TOKEN_HEADER} header that /seed_session returned.")


def _request_in(body: bytes) -> types.JSONRPCRequest | None:
    """None for a notification or a response, since a stateless server has no use for either."""
    try:
        fields = orjson.loads(body)
        dumps(fields)  # refuses what is nested too deeply
        message = types.JSONRPCMessage.model_validate(fields).root
    except ValueError:
        raise BadRequest(400, "the body must be one JSON-RPC message, in valid JSON.") from None
    return message if isinstance(message, types.JSONRPCRequest) else None


def _error(request_id: types.RequestId | None, code: int, message: str) -> bytes:
    return dumps({"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}})


def _receiving(body: bytes) -> Receive:
    """For the library, which reads the body that we have read already."""

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    return receive


def _listed(tool: Tool) -> types.Tool:
    return types.Tool(name=tool.name, description=tool.description, inputSchema=dict(tool.parameters))


def _result(output: Output) -> types.CallToolResult:
    if output.blocks:
        with contextlib.suppress(ValueError):  # blocks that MCP does not allow are still described in the text
            return types.CallToolResult(content=orjson.loads(output.blocks), isError=output.is_error)
    return types.CallToolResult(content=[types.TextContent(type="text", text=output.text)], isError=output.is_error)
