"""One session on a Gym server. The model reads what it would have read had Gym called that server itself.

That includes a 404, a 422 and the 500 of a tool that raised, all of which bad arguments can cause. A broken
connection is not the policy's doing, nor is an answer that Gym itself gives when it fails.
"""

import asyncio
import logging
import secrets
from collections.abc import Mapping
from typing import Any, Self

from broker.episodes import (
    MAX_BODY_BYTES,
    MAX_OUTPUT_BYTES,
    Answer,
    EpisodeFailed,
    Kind,
    Output,
    Tool,
    Verdict,
    why_uncallable,
)
from broker.parsing import exact_json
from broker.rows.row import Row
from broker.sources.content import blocks_of, output_from_blocks
from broker.sources.forwarding.upstream import RELEASE_SECONDS, Reply
from broker.sources.gym.refusals import why_unplayable
from broker.sources.gym.replica import Replica
from broker.sources.gym.verdict import read_verdict
from broker.sources.protocol import BadArguments, Episode, SourceFull, begun, parse_arguments

log = logging.getLogger(__name__)

_FULL = (429, 503)
_INVALID_PARAMS = -32602  # JSON-RPC's code
_GATEWAY = (502, 503, 504)

_GYMS_FAULTS = {
    b'"Request was cancelled"': Kind.LOST,
    b'"An unknown error occurred"': Kind.ENVIRONMENT_ERROR,
    b'"Hit an exception in ': Kind.ENVIRONMENT_ERROR,  # a server that the tool called, such as a model
}


def _fault_over_http(reply: Reply) -> Kind | None:
    """Only an answer's start counts. A tool's exception may repeat the model's words, but its class comes first."""
    if reply.status != 500:
        return None
    return next((kind for start, kind in _GYMS_FAULTS.items() if reply.body.startswith(start)), None)


def _fault_over_mcp(tool: str, output: Output) -> Kind | None:
    if not output.is_error:
        return None
    starts = {f"HTTP {status} from POST /{tool}: ": Kind.LOST for status in _GATEWAY}
    starts["Invalid Gym MCP session token."] = Kind.LOST
    starts[f"HTTP 500 from POST /{tool}: Hit an exception calling an inner server: "] = Kind.ENVIRONMENT_ERROR
    return next((kind for start, kind in starts.items() if output.text.startswith(start)), None)


class GymEpisode(Episode):
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._life = replica.life
        self._cookies: dict[str, str] = {}
        self._close_request = b""
        self._mcp: dict[str, Any] = {}

    @classmethod
    async def seed(cls, replica: Replica, row: Row) -> Self:
        episode = cls(replica)
        replica.episodes += 1
        return await begun(episode, episode._seed(row))

    async def call(self, tool: str, arguments: bytes) -> Output:
        if why_uncallable(tool, by_gym=not self._mcp):
            return Output.unknown_tool(tool)
        if self._mcp:
            result = await self._rpc("tools/call", {"name": tool, "arguments": parse_arguments(arguments)})
            output = output_from_blocks(blocks_of(result) or [], is_error=bool(result.get("isError")))
            if kind := _fault_over_mcp(tool, output):
                raise EpisodeFailed(kind, f'{self._replica.upstream.name} failed in "{tool}": {output.text}')
            return output
        reply = await self._post(f"/{tool}", arguments, limit=MAX_OUTPUT_BYTES)
        if kind := _fault_over_http(reply):
            raise EpisodeFailed(kind, self._answered(f"/{tool}", reply))
        return reply.as_output()

    async def score(self, answer: Answer) -> Verdict:
        reply = await self._post("/verify", answer.request)
        if not reply.ok:
            return Verdict.masked(Kind.SCORING_FAILED, self._answered("/verify", reply))
        return read_verdict(answer.request, reply.body)

    async def close(self) -> None:
        try:
            if self._close_request and self._life == self._replica.life:
                async with asyncio.timeout(RELEASE_SECONDS):
                    reply = await self._post("/close_session", self._close_request)
                if not reply.ok:
                    log.warning("a session may be left open: %s", self._answered("/close_session", reply))
        except (EpisodeFailed, TimeoutError) as error:
            log.warning("a session may be left open on %s: %r", self._replica.upstream.name, error)
        finally:
            self._replica.episodes -= 1

    async def _seed(self, row: Row) -> None:
        if row.typed:
            reply = await self._seed_typed(row)
        else:
            reply = await self._send("/seed_session", row.raw)
        if not reply.ok:
            reason = self._answered("/seed_session", reply)
            if reply.status in _FULL:
                self._close_request = b""
                raise SourceFull(reason)
            if reply.status in _GATEWAY:
                raise EpisodeFailed(Kind.LOST, reason)
            raise EpisodeFailed(Kind.BAD_ROW if reply.status in (400, 422) else Kind.DEPLOY_FAILED, reason)
        seeded = reply.fields
        if cause := why_unplayable(seeded):
            raise EpisodeFailed(Kind.BAD_ROW, f"{self._replica.upstream.name} cannot be served: {cause}")
        self.tools = row.tools
        if not self.tools:
            await self._find_mcp_tools(seeded)

    async def _seed_typed(self, row: Row) -> Reply:
        # A server answers a repeated id with the session it has, and refuses one that was closed. A requeued or
        # replayed episode needs a fresh session, so each start has an id of its own.
        session = {"resources_session_id": f"{row.fields['resources_session_id']}-{secrets.token_hex(8)}"}
        self._close_request = exact_json.dumps(session | {"episode_id": row.fields["episode_id"]})
        reply = await self._send("/seed_session", exact_json.dumps(row.fields | session))
        if not _read_as_legacy(reply, row):
            return reply
        self._close_request = b""
        self._cookies.clear()  # they may name a session that began with the defaults
        return await self._send("/seed_session", exact_json.dumps(row.data))

    async def _find_mcp_tools(self, seeded: dict[str, Any]) -> None:
        """A model that is shown no tools can only learn of them over MCP, where the server may narrow them."""
        access = seeded.get("resources_tools") or seeded.get("mcp")
        if isinstance(access, dict):
            self._mcp = {"url_path": "/mcp", "headers": {}} | access
            listed = await self._rpc("tools/list", {})
            self.tools = [
                Tool(each["name"], each.get("description") or "", each["inputSchema"]) for each in listed["tools"]
            ]

    async def _rpc(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """Gym's MCP is stateless and answers in JSON, so one POST is the whole exchange."""
        try:
            body = exact_json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        except ValueError as error:
            raise BadArguments(f"The arguments cannot be sent: {error}") from None
        path = "/" + self._mcp["url_path"].lstrip("/")
        headers = {"Accept": "application/json, text/event-stream", **self._mcp["headers"]}
        reply = await self._post(path, body, headers)
        match reply.fields:
            case {"result": dict(result)}:
                return result
            case {"error": {"code": code, "message": message}} if method == "tools/call" and (
                code == _INVALID_PARAMS or reply.status == 400
            ):
                raise BadArguments(message)
        raise EpisodeFailed(Kind.ENVIRONMENT_ERROR, self._answered(path, reply))

    async def _post(
        self, path: str, body: bytes, headers: Mapping[str, str] | None = None, limit: int = MAX_BODY_BYTES
    ) -> Reply:
        """`_send` for a session that has been seeded, which is lost if its server has gone down since."""
        if self._life != self._replica.life:
            raise EpisodeFailed(Kind.LOST, f"{self._replica.upstream.name} went down after it seeded the episode.")
        reply = await self._send(path, body, headers, limit)
        if reply.status in _GATEWAY:
            raise EpisodeFailed(Kind.LOST, self._answered(path, reply))
        return reply

    async def _send(
        self, path: str, body: bytes, headers: Mapping[str, str] | None = None, limit: int = MAX_BODY_BYTES
    ) -> Reply:
        if self._cookies:
            headers = {**(headers or {}), "Cookie": "; ".join(map("=".join, self._cookies.items()))}
        reply = await self._replica.request(path, body, headers, limit)
        self._cookies.update((name, cookie.coded_value) for name, cookie in reply.cookies.items())
        return reply

    def _answered(self, path: str, reply: Reply) -> str:
        return f"{self._replica.upstream.name}{path} answered {reply}"


def _read_as_legacy(reply: Reply, row: Row) -> bool:
    """Whether the server knows only the legacy flow. It then misses the task's fields, or plays their defaults."""
    fields = reply.fields
    if reply.ok:
        return "resources_session_id" not in fields
    missing = [{"type": "missing", "loc": ["body", name]} for name in row.data]
    errors = fields.get("detail")
    return isinstance(errors, list) and any(
        isinstance(error, dict) and {"type": error.get("type"), "loc": error.get("loc")} in missing for error in errors
    )
