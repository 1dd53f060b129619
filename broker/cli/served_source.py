"""A broker's only bundle as a `Source`, so that a trial plays it through a real broker and a real worker."""

import asyncio
import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from broker import client
from broker.episodes import Answer, BrokerError, Catalog, EpisodeFailed, Failure, Output, Task, Tool, Verdict
from broker.sources import Episode, Source, SourceFull

_POLL_INTERVAL = 0.01
_RAISED = re.compile(r"(?:the deploy|a tool call|scoring) (raised .*)", re.DOTALL)


class ServedSource(Source):
    def __init__(self, address: str) -> None:
        self._client = client.Client(address)

    async def open(self) -> Catalog:
        _, catalog = await self._client.describe()
        await self._client.__aenter__()
        return catalog

    async def start(self, task: Task) -> Episode:
        async with contextlib.AsyncExitStack() as cleanup:
            playing = self._client.play(split=task.split, index=task.index, row=task.row)
            episode = await cleanup.enter_async_context(playing)
            tools = await self._tools_once_deployed(episode)
            closing = contextlib.AsyncExitStack()
            closing.push_async_callback(self._until_torn_down)
            closing.push_async_exit(cleanup.pop_all())
        return _ServedEpisode(episode, tools, closing)

    async def close(self) -> None:
        await self._client.__aexit__()

    async def _tools_once_deployed(self, episode: client.Episode) -> list[Tool]:
        listing = asyncio.create_task(episode.tools())
        try:
            while not listing.done():
                if (await self._status())["source_full"]:
                    raise SourceFull
                await asyncio.wait([listing], timeout=10 * _POLL_INTERVAL)
            return listing.result()
        except EpisodeFailed as failed:
            _refuse_if_raised("deploy", failed.failure)
            raise
        finally:
            listing.cancel()

    async def _until_torn_down(self) -> None:
        while any((await self._status())["usage"]["slots"].values()):
            await asyncio.sleep(_POLL_INTERVAL)

    async def _status(self) -> Any:
        return (await self._client.status())["bundles"][0]


class _ServedEpisode(Episode):
    def __init__(self, episode: client.Episode, tools: Sequence[Tool], cleanup: contextlib.AsyncExitStack) -> None:
        self.tools = tools
        self._episode = episode
        self._cleanup = cleanup

    async def call(self, tool: str, arguments: bytes) -> Output:
        try:
            return await self._episode.call(tool, arguments)
        except EpisodeFailed as failed:
            _refuse_if_raised("call", failed.failure)
            raise

    async def score(self, answer: Answer) -> Verdict:
        verdict = await self._episode.verify(answer.reply, request=answer.request)
        if verdict.failure is None:
            return verdict
        _refuse_if_raised("score", verdict.failure)
        return replace(verdict, components={})  # the broker's addition

    async def close(self) -> None:
        await self._cleanup.aclose()


def _refuse_if_raised(step: str, failure: Failure) -> None:
    """The source's own exception says more than the kind of mask that it led to."""
    if raised := _RAISED.fullmatch(failure.reason):
        raise BrokerError(f"{step} {raised[1]}")
