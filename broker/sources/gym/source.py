"""Chooses the replica for each episode, and notices when one dies.

A Gym server that restarts still accepts its old cookies, and would score a session whose state it has forgotten.
So a replica that refuses a connection loses every episode that it had, even if it is back before their next call.
"""

import asyncio
import re

from broker.episodes import Catalog, EpisodeFailed, Kind, Task
from broker.sources.gym.episode import GymEpisode
from broker.sources.gym.replica import Replica
from broker.sources.protocol import Episode, ServerDown, Source, SourceFull
from broker.sources.rows import Row
from broker.sources.upstream import CONNECT_SECONDS

WATCH_SECONDS = 1  # a Gym server takes several times as long to start


class GymSource(Source):
    def __init__(self, source: str) -> None:
        self._replicas = [Replica(re.sub(r"(?i)^\s*gym\+", "", url)) for url in source.split(",")]
        self._watchers: list[asyncio.Task[None]] = []

    async def open(self) -> Catalog:
        try:
            problems = await asyncio.gather(*map(_probe, self._replicas))
            if all(problems):
                raise ServerDown(f"no Gym server answers: {' '.join(problems)} Start one, or fix the address.")
        except BaseException:
            await self.close()
            raise
        self._watchers = [asyncio.create_task(_watch(replica)) for replica in self._replicas]
        return Catalog(whole_rows=True, any_tool=True)

    async def start(self, task: Task) -> Episode:
        row = Row.parse(task.row)
        setbacks: list[Exception] = []
        for replica in sorted(self._replicas, key=lambda replica: (not replica.reachable, replica.episodes)):
            try:
                return await GymEpisode.seed(replica, row)
            except SourceFull as full:
                setbacks.insert(0, full)  # a replica that is only busy is worth waiting for
            except EpisodeFailed as failed:
                if failed.failure.kind != Kind.LOST:
                    raise
                setbacks.append(failed)
        raise setbacks[0]

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)
        for replica in self._replicas:
            await replica.upstream.close()


async def _probe(replica: Replica) -> str:
    """Why the replica does not answer, or "" if it does. As for Gym, any HTTP answer means ready."""
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            await replica.request("/")
    except EpisodeFailed as failed:
        return failed.failure.reason
    except TimeoutError:
        replica.reachable = False
        return f"{replica.upstream.name} was silent for {CONNECT_SECONDS} s."
    return ""


async def _watch(replica: Replica) -> None:
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        if replica.episodes or not replica.reachable:
            await _probe(replica)
