"""One Gym server of a source, and what its answers have shown of its health."""

import asyncio
import functools
from collections.abc import Mapping

from broker.episodes import GYM_ROUTES, MAX_BODY_BYTES, EpisodeFailed, Kind
from broker.sources.forwarding.upstream import CONNECT_SECONDS, NothingListens, Reply, Upstream

_NO_SERVER = (502, 503)


class Replica:
    def __init__(self, url: str) -> None:
        self.upstream = Upstream(url)
        self.episodes = 0
        self.reachable = True
        self.life = 0
        """Goes up whenever the server is found dead. A session does not outlast the life that seeded it."""

    async def request(
        self,
        path: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        limit: int = MAX_BODY_BYTES,
    ) -> Reply:
        """A POST follows redirects, as Gym's client does."""
        may_lead_to = None if body is None else functools.partial(_may_redirect, path)
        try:
            reply = await self.upstream.request(path, body, headers, limit, may_lead_to)
        except EpisodeFailed as failed:
            self.reachable = failed.failure.kind != Kind.LOST
            if isinstance(failed, NothingListens):
                self.life += 1
            raise
        self.reachable = True
        return reply

    async def probe(self) -> str:
        """Why the server does not answer, or "" if it does. A proxy stays up when its server dies, and says so."""
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                reply = await self.upstream.request("/")
        except TimeoutError:  # a verifier may only have blocked its loop
            self.reachable = False
            return f"{self.upstream.name} was silent for {CONNECT_SECONDS} s."
        except EpisodeFailed as failed:
            problem = failed.failure.reason
        else:
            problem = f"{self.upstream.name} answered {reply}." if reply.status in _NO_SERVER else ""
        self.reachable = not problem
        if problem:
            self.life += 1
        return problem


def _may_redirect(path: str, target: str) -> bool:
    """A tool's call never reaches one of Gym's routes, or a model could verify or seed."""
    return path.strip("/") in GYM_ROUTES or target.strip("/") not in GYM_ROUTES
