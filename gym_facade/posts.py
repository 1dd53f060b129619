"""A POST as the routes read it, and the reply that they give. Every reply sets the cookie, errors too."""

import hashlib
import re
from typing import NamedTuple
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope

from broker.episodes import MIB
from gym_facade.bodies import BadRequest
from gym_facade.cookie import Cookie, read_cookie
from gym_facade.server.connection import Connection

JSON = b"application/json"
TEXT = b"text/plain; charset=utf-8"
ROLLOUT_PREFIX = re.compile(r"/ng-rollout/[A-Za-z0-9][A-Za-z0-9._-]*(?:/training-token-capture)?(?=/)")
"""What Gym may put before any path, to name the rollout."""


class Head(NamedTuple):
    """What a request's headers say."""

    cookie: Cookie | None
    resends: bool
    """The caller is Gym's client, which sends a request again when its connection drops."""
    idempotency_key: bytes
    content_length: int


class Post(NamedTuple):
    head: Head
    body: bytes
    tool: str
    """The name in the path, still escaped."""
    connection: Connection | None


def routed_path(scope: Scope) -> str:
    """The path as it was sent, still escaped, without Gym's prefix that names the rollout."""
    raw_path: bytes | None = scope.get("raw_path")  # optional in ASGI
    path = raw_path.decode("latin-1") if raw_path else quote(scope["path"])
    root = scope.get("root_path", "")
    start = len(root) if path.startswith(root) else 0
    if prefix := ROLLOUT_PREFIX.match(path, start):
        return path[:start] + path[prefix.end() :]
    return path


def read_head(scope: Scope) -> Head:
    cookie: Cookie | None = None
    resends = False
    idempotency_key = b""
    content_length = 0
    for name, value in scope["headers"]:
        if name == b"cookie":
            cookie = cookie or read_cookie(value)
        elif name == b"user-agent":
            resends = b"aiohttp" in value
        elif name == b"content-length":
            content_length = int(value)
        elif name == b"idempotency-key" and value:
            idempotency_key = hashlib.blake2b(value, digest_size=16).digest()
    return Head(cookie, resends, idempotency_key, content_length)


async def read_body(receive: Receive, head: Head, limit: int) -> bytes:
    """A body that is announced as too large is refused unread."""
    chunks = []
    size = 0
    while size <= limit and head.content_length <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunk = message.get("body", b"")
        chunks.append(chunk)
        size += len(chunk)
        if size <= limit and not message.get("more_body"):
            return b"".join(chunks)
    raise BadRequest(413, f"the body is over the limit of {limit // MIB} MiB.")


def reply(body: bytes, cookie: Cookie | None, status: int = 200, media_type: bytes = JSON) -> Response:
    response = Response(body, status)
    response.raw_headers.append((b"content-type", media_type))
    if cookie:
        response.raw_headers.append(cookie.header())
    return response
