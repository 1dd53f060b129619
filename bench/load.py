"""The load generator: rollouts as Gym's agent plays them. A figure counts only if every reward behind it was right."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable

import aiohttp
import orjson

from bench.contenders import Contender
from bench.servers.tally import TOOL, reward_for
from bench.transcripts import CALLS, response

_RESEND_AFTER = 0.5
_MOST_RESENDS = 120
"""Gym resends for ever. A benchmark whose server has died should end."""
_HEADERS = {"Content-Type": "application/json"}
_RESPONSE = orjson.Fragment(orjson.dumps(response(calls=CALLS)))


class WrongReward(AssertionError):
    """A rollout was masked, refused or scored wrongly."""


class Rollout:
    def __init__(self, session: aiohttp.ClientSession, contender: Contender, row: dict) -> None:
        self._session, self._contender, self._row = session, contender, row
        self._cookies, self._calls = None, 0

    async def post(self, path: str, body: dict) -> bytes:
        url, data = f"{self._contender.url}/{path}", orjson.dumps(body)
        for resends in itertools.count():
            try:
                reply = await self._session.post(url, data=data, cookies=self._cookies, headers=_HEADERS)
                break
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                if resends == _MOST_RESENDS:
                    raise
                await asyncio.sleep(_RESEND_AFTER)
        self._cookies = reply.cookies or self._cookies
        content = await reply.read()
        if reply.status != 200:
            raise WrongReward(f"{url} answered {reply.status}: {content[:500]!r}")
        return content

    async def seed(self) -> None:
        await self.post("seed_session", self._row)

    async def add(self, **arguments: float) -> None:
        await self.post(TOOL, arguments)
        self._calls += 1

    async def verify(self, transcript: dict | orjson.Fragment = _RESPONSE) -> dict:
        verdict = orjson.loads(await self.post("verify", self._row | {"response": transcript}))
        if verdict.get("mask_sample"):
            raise WrongReward(f"{self._row['task_id']} was masked: {verdict.get('failure_reason')}")
        return verdict

    async def abandon(self) -> None:
        async with self._session.delete(f"{self._contender.url}/close_session", cookies=self._cookies) as reply:
            reply.raise_for_status()

    async def finish(self, transcript: dict | orjson.Fragment = _RESPONSE) -> dict:
        """Verifies a tally, and holds its reward against the calls made."""
        verdict = await self.verify(transcript)
        if self._contender.scores:
            check_reward(verdict["reward"], reward_for(self._row["index"], self._calls))
        return verdict

    async def play(self, calls: int = CALLS, **arguments: float) -> None:
        await self.seed()
        for _ in range(calls):
            await self.add(**arguments)
        await self.finish()


def check_reward(found: float, expected: float) -> None:
    if found != expected:
        raise WrongReward(f"a reward of {found} should have been {expected}")


async def together(work: Iterable[Awaitable]) -> list[float]:
    """Starts all of it at once. Returns the seconds that each piece took."""

    async def timed(piece):
        began = time.perf_counter()
        await piece
        return time.perf_counter() - began

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(timed(piece)) for piece in work]
    return [task.result() for task in tasks]


async def repeat(action: Callable[[int], Awaitable], players: int, seconds: float) -> list[float]:
    """Each player acts at least once, and again until the time is up. Returns the seconds that each action took."""
    latencies, deadline = [], time.perf_counter() + seconds

    async def player(number):
        while True:
            began = time.perf_counter()
            await action(number)
            latencies.append((ended := time.perf_counter()) - began)
            if ended >= deadline:
                return

    await together(map(player, range(players)))
    return latencies
