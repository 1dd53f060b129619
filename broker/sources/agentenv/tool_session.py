"""One MCP session with an environment, on a connection that is kept. No request is sent twice.

AgentEnv's own client costs several times the CPU, and drops its connection after each reply that comes as a stream.
This one sends the same requests, and words a refusal the same, because the model reads that.
"""

import asyncio
import contextlib
import itertools
import json
from collections.abc import AsyncGenerator
from typing import Any, Self

import aiohttp
import pydantic
from agent_env.providers.sandbox_providers.sandbox_provider import sandbox_request_headers_for_url
from agentenv_protocol import PROTOCOL_VERSION, EnvironmentTool, ToolResult  # type: ignore[import-untyped]

from broker.episodes import Output, Tool
from broker.parsing import exact_json
from broker.sources.agentenv.patches import shared_tls_context
from broker.sources.content import blocks_of, output_from_blocks
from broker.sources.forwarding.upstream import KEEP_ALIVE_SECONDS

_MCP_VERSION = "2025-11-25"
_SESSION = "Mcp-Session-Id"
_HEADERS = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
_CLOSE_SECONDS = 5
_STREAM_END_SECONDS = 0.02
"""A server ends its stream just after the reply. The connection to one that does not is dropped."""
_LONGEST_LINE = 2**30  # an event is one line, and the worker has its own limit on outputs


class ToolSessionError(Exception):
    """The environment gave no usable answer."""


class _Refused(ToolSessionError):
    """The environment is alive, and will not take this request."""


class ToolSession:
    def __init__(self, url: str) -> None:
        self._url = url
        self._ids = itertools.count(1)

    async def __aenter__(self) -> Self:
        # These look-ups cost as much as a request, and only a remote sandbox needs them.
        remote = not self._url.startswith("http://127.0.0.1:")
        self._headers = _HEADERS | (sandbox_request_headers_for_url(self._url) if remote else {})
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(keepalive_timeout=KEEP_ALIVE_SECONDS, ssl=shared_tls_context()),
            cookie_jar=aiohttp.CookieJar(unsafe=True),
            timeout=aiohttp.ClientTimeout(),
            trust_env=remote,
            read_bufsize=_LONGEST_LINE,
        )
        try:
            client = {"name": "agentenv-protocol", "version": PROTOCOL_VERSION}
            hello = {"protocolVersion": _MCP_VERSION, "capabilities": {}, "clientInfo": client}
            agreed = await self._request("initialize", hello)
            self._headers["MCP-Protocol-Version"] = agreed.get("protocolVersion") or _MCP_VERSION
            await self._post({"jsonrpc": "2.0", "method": "notifications/initialized"})
        except BaseException:
            await self._client.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._client:
            if _SESSION in self._headers:
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    async with asyncio.timeout(_CLOSE_SECONDS):
                        async with self._client.delete(self._url, headers=self._headers) as response:
                            await response.read()

    async def list_tools(self) -> list[Tool]:
        tools: list[Tool] = []
        page: dict[str, Any] = {}
        while True:
            result = await self._request("tools/list", page)
            if not isinstance(result.get("tools"), list):
                raise ToolSessionError("tools/list: the result has no list of tools")
            tools += [as_tool(_read(EnvironmentTool, tool)) for tool in result["tools"]]
            if not result.get("nextCursor"):
                return tools
            page = {"cursor": result["nextCursor"]}

    async def call(self, tool: str, arguments: dict[str, Any]) -> Output:
        try:
            sent = await self._request("tools/call", {"name": tool, "arguments": arguments})
        except _Refused as refusal:
            return Output(f"error: ToolSessionError: {refusal}", is_error=True)
        result = _read(ToolResult, sent | {"content": blocks_of(sent)})
        return output_from_blocks(result.content, is_error=result.isError)

    async def _request(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        reply = await self._post({"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params})
        match reply:
            case {"error": dict(error)}:
                raise _Refused(f"{method} failed: {error.get('message')} (code {error.get('code')})")
            case {"error": message}:
                raise _Refused(f"{method} failed: {message} (code None)")
            case {"result": dict(result)}:
                return result
        raise ToolSessionError(f"{method}: the reply has no result")

    async def _post(self, message: dict[str, Any]) -> object:
        method = message["method"]
        body = aiohttp.BytesPayload(exact_json.dumps(message))
        try:
            async with self._client.post(self._url, data=body, headers=self._headers) as response:
                if not response.ok:
                    said = (await response.read()).decode(errors="replace")[:1000]
                    kind = _Refused if response.status == 413 else ToolSessionError
                    raise kind(f"{method}: HTTP {response.status} from {self._url}: {said}")
                if method == "initialize" and _SESSION in response.headers:
                    self._headers[_SESSION] = response.headers[_SESSION]
                return await _reply_in(response, message["id"]) if "id" in message else None
        except (aiohttp.ClientError, ValueError) as error:
            raise ToolSessionError(f"{method}: {type(error).__name__}: {error}") from error


def as_tool(listed: EnvironmentTool) -> Tool:
    return Tool(listed.name, listed.description or "", listed.inputSchema or {"type": "object"})


def _read(model: type[pydantic.BaseModel], value: object) -> Any:
    try:
        return model.model_validate(value)
    except pydantic.ValidationError as error:
        raise ToolSessionError(f"the result cannot be read: {error}") from error


async def _reply_in(response: aiohttp.ClientResponse, request: int) -> object:
    if response.content_type == "application/json":
        return json.loads(await response.read())
    if response.content_type != "text/event-stream":
        raise ValueError(f"the reply is {response.content_type}")
    async with contextlib.aclosing(_messages_in(response.content)) as messages:
        async for message in messages:
            if isinstance(message, dict) and message.get("id") == request and message.keys() & {"result", "error"}:
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    async with asyncio.timeout(_STREAM_END_SECONDS):
                        await response.content.read()
                return message
    raise ValueError("the stream ended before the reply")


async def _messages_in(stream: aiohttp.StreamReader) -> AsyncGenerator[object, None]:
    """The JSON of each server-sent event of the type `message`."""
    event = "message"
    data: list[str] = []
    async for line in stream:
        field, colon, value = line.decode(errors="replace").rstrip("\r\n").partition(":")
        if field == "data":
            data.append(value)
        elif field == "event":
            event = value.strip()
        elif not field and not colon:
            text = "\n".join(data)
            if event == "message" and text.strip():
                yield json.loads(text)
            event = "message"
            data = []
