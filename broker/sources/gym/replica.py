"""One Gym server of a source, and what its answers have shown of its health."""

from collections.abc import Mapping

from broker.episodes import MAX_BODY_BYTES, EpisodeFailed, Kind
from broker.sources.upstream import NothingListens, Reply, Upstream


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
        try:
            reply = await self.upstream.request(path, body, headers, limit)
        except EpisodeFailed as failed:
            self.reachable = failed.failure.kind != Kind.LOST
            if isinstance(failed, NothingListens):
                self.life += 1
            raise
        self.reachable = True
        return reply
