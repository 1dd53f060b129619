"""Chooses the replica for each episode, and notices when one dies.

A Gym server that restarts still accepts its old cookies, and would score a session whose state it has forgotten.
So a replica that is found dead loses every episode that it had, even if it is back before their next call.
"""

import asyncio
import hashlib
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from broker.episodes import BrokerError, Catalog, EpisodeFailed, Kind, Output, Task
from broker.rows.row import GROUP_ID, Row
from broker.sources.gym.description import Description, fields_of
from broker.sources.gym.episode import GymEpisode
from broker.sources.gym.refusals import why_unservable
from broker.sources.gym.replica import Replica
from broker.sources.protocol import Episode, ServerDown, Source, SourceFull

WATCH_SECONDS = 1  # a Gym server takes several times as long to start
_AGGREGATE = "/aggregate_metrics"

T = TypeVar("T")


class GymSource(Source):
    def __init__(self, source: str) -> None:
        self._replicas = [Replica(re.sub(r"(?i)^\s*gym\+", "", url)) for url in source.split(",")]
        self._watchers: list[asyncio.Task[None]] = []
        self._in_groups = False
        """A server answers no verify of a group, the rollouts of one prompt, until it has all of them."""

    async def open(self) -> Catalog:
        try:
            problems = await asyncio.gather(*map(Replica.probe, self._replicas))
            if all(problems):
                raise ServerDown(f"no Gym server answers: {' '.join(problems)} Start one, or fix the address.")
            described = await asyncio.gather(*(_describe(each) for each in self._replicas if each.reachable))
        except BaseException:
            await self.close()
            raise
        self._in_groups = any(GROUP_ID in fields_of(Description(each).requests("/verify")) for each in described)
        self._watchers = [asyncio.create_task(_watch(replica)) for replica in self._replicas]
        return Catalog(whole_rows=True, any_tool=True, in_groups=self._in_groups)

    async def start(self, task: Task) -> Episode:
        row = Row.parse(task.row)
        return await self._on_first_able(self._preferred_for(row), lambda replica: GymEpisode.seed(replica, row))

    async def aggregate_metrics(self, request: bytes) -> Output:
        try:
            reply = await self._on_first_able(self._least_busy(), lambda each: each.request(_AGGREGATE, request))
        except EpisodeFailed as failed:
            return Output(f"The Gym server gave no statistics: {failed.failure.reason}", is_error=True, status=502)
        return reply.as_output()

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)
        for replica in self._replicas:
            await replica.upstream.close()

    def _least_busy(self) -> list[Replica]:
        return sorted(self._replicas, key=lambda replica: (not replica.reachable, replica.episodes))

    def _preferred_for(self, row: Row) -> list[Replica]:
        group = row.group(or_prompt=self._in_groups) if len(self._replicas) > 1 else None
        if group is None:
            return self._least_busy()
        return sorted(self._replicas, key=lambda each: (not each.reachable, _rank(group, each)))

    async def _on_first_able(self, replicas: list[Replica], attempt: Callable[[Replica], Awaitable[T]]) -> T:
        setbacks: list[Exception] = []
        for replica in replicas:
            try:
                return await attempt(replica)
            except SourceFull as full:
                if self._in_groups:  # the rest of the group waits there
                    raise
                setbacks.insert(0, full)  # a replica that is only busy is worth waiting for
            except EpisodeFailed as failed:
                if failed.failure.kind != Kind.LOST:
                    raise
                setbacks.append(failed)
        raise setbacks[0]


async def _describe(replica: Replica) -> dict[str, Any]:
    """Its OpenAPI document, which is empty if it has none. Raises `BrokerError` if that shows it cannot be served."""
    try:
        reply = await replica.request("/openapi.json")
    except EpisodeFailed as failed:
        raise ServerDown(f"a Gym server stopped answering: {failed.failure.reason} Start it again.") from failed
    openapi = reply.fields
    if cause := why_unservable(openapi, reply.cookies):
        raise BrokerError(f"{replica.upstream.name} cannot be served: {cause}")
    return openapi


async def _watch(replica: Replica) -> None:
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        if replica.episodes or not replica.reachable:
            await replica.probe()


def _rank(group: bytes, replica: Replica) -> bytes:
    """Every worker puts a group on its lowest replica, so all agree, and one that goes moves no other's groups."""
    return hashlib.blake2b(replica.upstream.name.encode() + group, digest_size=8).digest()
