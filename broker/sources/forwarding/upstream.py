"""An upstream: someone else's server, which a source forwards to over HTTP.

A POST is sent again only where a redirect says so, no redirect leads off the server, and no message shows a password
from the URL.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http.cookies import SimpleCookie
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from yarl import URL

from broker.episodes import MAX_BODY_BYTES, MIB, BrokerError, EpisodeFailed, Kind, Output
from broker.parsing import exact_json

CONNECT_SECONDS = 10
# A request sent just as the server drops an idle connection is lost, and may not be sent again. So we drop it first,
# well inside the 5 s that uvicorn allows by default.
KEEP_ALIVE_SECONDS = 2
# How long a start that failed or was cancelled waits for the server to let go. The worker's timeout has fired by then.
RELEASE_SECONDS = 30


class NothingListens(EpisodeFailed):
    """Nothing listens at the address, so whatever the server held in memory is gone."""


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    media_type: str
    cookies: SimpleCookie
    body: bytes

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def fields(self) -> dict[str, Any]:
        """The JSON object in its body, or an empty one."""
        try:
            parsed = exact_json.loads(self.body)
        except ValueError:
            return {}
        return parsed if isinstance(parsed, dict) else {}

    def as_output(self) -> Output:
        text = self.body.decode(errors="replace")
        return Output(text, is_error=self.status >= 400, status=self.status, media_type=self.media_type)

    def __str__(self) -> str:
        return f"HTTP {self.status}: {' '.join(self.body[:500].decode(errors='replace').split())}"


class Upstream:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url.strip())
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.query or parts.fragment:
            shown = url.rpartition("@")[2].partition("?")[0]
            raise BrokerError(f'"{shown}" is not a server\'s address. Write it as http://HOST:PORT.')
        self.url = parts.geturl().rstrip("/")
        self.name = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")
        self._client: aiohttp.ClientSession | None = None

    async def request(
        self,
        path: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        limit: int = MAX_BODY_BYTES,
        may_lead_to: Callable[[str], bool] | None = None,
    ) -> Reply:
        """Posts `body` as JSON, or gets `path` if there is none. A broken connection is `Kind.LOST`.

        With `may_lead_to`, a redirect to a path that it allows is followed, and any other fails the episode.
        """
        if self._client is None:
            self._client = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),  # cookies belong to episodes
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
                headers={"Content-Type": "application/json"},
            )
        try:
            async with self._client.request(
                "GET" if body is None else "POST",
                self.url + path,
                data=None if body is None else aiohttp.BytesPayload(body, content_type="application/json"),
                headers=headers,
                allow_redirects=may_lead_to is not None,
                middlewares=[self._fence(path, may_lead_to)] if may_lead_to else (),
            ) as response:
                received = bytearray()
                async for chunk in response.content.iter_any():
                    received += chunk
                    if len(received) > limit:
                        raise EpisodeFailed(Kind.TOO_LARGE, f"{self.name}{path} answered with over {limit // MIB} MiB.")
                media_type = response.headers.get("Content-Type", "")
                return Reply(response.status, media_type, response.cookies, bytes(received))
        except aiohttp.ClientError as error:
            if isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, ConnectionRefusedError):
                raise NothingListens(Kind.LOST, f"nothing listens at {self.name}.") from error
            cause = " ".join(str(error).replace(self.url, self.name).split()) or type(error).__name__
            raise EpisodeFailed(Kind.LOST, f"the connection to {self.name} failed: {cause.rstrip('.')}.") from error

    async def close(self) -> None:
        """Drops its connections. A later request makes new ones."""
        if client := self._client:
            self._client = None
            await client.close()

    def _fence(self, path: str, may_lead_to: Callable[[str], bool]) -> aiohttp.ClientMiddlewareType:
        """aiohttp passes it each request of a chain of redirects, before it connects."""
        server = URL(self.name)
        origin = _origin(server)
        root = server.path.rstrip("/")

        async def check(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
            url = request.url
            within = f"{url.path}/".startswith(f"{root}/") and _origin(url) == origin
            if not (within and may_lead_to(url.path.removeprefix(root))):
                raise EpisodeFailed(
                    Kind.ENVIRONMENT_ERROR,
                    f"{self.name}{path} redirects to {url.with_query(None)}, which is not followed. "
                    "A redirect must stay on its server, and a tool's must not lead to one of Gym's routes.",
                )
            return await send(request)

        return check


def _origin(url: URL) -> tuple[object, ...]:
    """With the port, whether or not it is written."""
    return url.scheme, url.host, url.port
