"""One server's sweep. Each play has a fresh server, so none meets a group, a cache or a counter of another's."""

import contextlib
import re
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp

from broker.sources.gym.refusals import why_unservable
from tests.gym_sweep import agent
from tests.gym_sweep.comparison import differences, is_masked, not_by_chance
from tests.gym_sweep.judge import judging
from tests.gym_sweep.outcome import DIFFERS, EQUAL, NOT_STARTED, REFUSED, UNSCORED, Outcome
from tests.gym_sweep.scripts import groups_for
from tests.gym_sweep.server import DoesNotStart, running
from tests.stack import Stack

SLOTS = 4
"""Fewer than any group has rollouts."""
FURTHER_DIRECT_PLAYS = 2

_START_CAUSES = {
    r"No module named|ImportError": "a package is missing",
    r"no answer|not ready": "it waits for something that is not here",
    r"(?i)api.?key|token|placeholder|must be set|validation error": "it needs a key or a setting",
    r"(?i)download|connect|resolve|offline|clone|install|URLError|failed to load": "it downloads or installs",
    r"(?i)FileNotFound|LookupError|not found|no such file": "it needs data or a program that Gym does not ship",
}


async def sweep(shipped, ray_address):
    async with judging(shipped) as judge_port:
        try:
            return await _Sweep(shipped, judge_port, ray_address).outcome()
        except DoesNotStart as error:
            causes = (cause for words, cause in _START_CAUSES.items() if re.search(words, str(error)))
            return Outcome(shipped.name, NOT_STARTED, next(causes, "another error"), [str(error)[:200]])


class _Sweep:
    def __init__(self, shipped, judge_port, ray_address):
        self._shipped = shipped
        self._server = lambda: running(shipped, judge_port, ray_address)
        self._known_agents = [kind for kind in shipped.agents if kind in agent.MANNERS]
        self._manners = sorted({_manner(kind, shipped) for kind in self._known_agents}) or [agent.Manner()]

    async def outcome(self):
        async with self._server() as url:
            if refusal := why_unservable(await _description(url)):
                return await self._refused(url, refusal)
            if self._shipped.agents and not self._known_agents:
                return self._differs(f"it is not refused, though it is driven by {self._shipped.agents}")
            try:
                direct = await self._play(url)
            except TimeoutError:
                raise DoesNotStart(f"it listens, but gave no answer in {agent.ANSWER_SECONDS} s") from None
        if all(each.failure.startswith("/seed_session") for each in direct.rollouts):
            raise DoesNotStart(direct.rollouts[0].failure)
        try:
            async with self._server() as url:
                ours = await self._play_through_us(url)
        except (TimeoutError, AssertionError, aiohttp.ClientError) as error:
            return self._differs(f"the play through us failed: {error!r:.1000}")
        return await self._compared(direct, ours)

    async def _refused(self, url, refusal):
        if self._known_agents:
            return self._differs(f"it is driven by {self._known_agents}, and yet refused: {refusal}")
        with _stack() as stack:
            try:
                await stack.broker(source=f"gym+{url}")
            except AssertionError as ended:
                if refusal in str(ended):
                    return Outcome(self._shipped.name, REFUSED, re.match(r"[^,:(]*[^,:( ]", refusal)[0])
                return self._differs(f"the broker ended, but not with the cause: {ended}")
        return self._differs(f"the broker serves it, though {refusal}")

    async def _play_through_us(self, url):
        mcp = ["--mcp"] if any(manner.calls == "mcp" for manner in self._manners) else []
        with _stack() as stack:
            broker = await stack.broker(f"--capacity={SLOTS}", "--workers=1", source=f"gym+{url}")
            facade = await stack.facade(broker, *mcp)
            return await self._play(facade.url)

    async def _play(self, url):
        return await agent.play(url, groups_for(self._shipped), self._manners)

    async def _compared(self, direct, ours):
        found = unexplained = differences(direct, ours)
        for _ in range(FURTHER_DIRECT_PLAYS):
            if unexplained:
                async with self._server() as url:
                    unexplained = not_by_chance(unexplained, direct, await self._play(url))
        if unexplained:
            return self._differs(*unexplained)
        counts = self._counts(direct)
        if not counts["scored"]:
            first = direct.rollouts[0]
            reason = first.failure or first.verifies[-1].get("failure_reason")
            return Outcome(self._shipped.name, UNSCORED, "it scores nothing offline", [reason], counts)
        return Outcome(self._shipped.name, EQUAL, "", list(_remarks(direct, found)), counts)

    def _counts(self, played):
        results = [each.verifies[-1] for each in played.rollouts if not (each.failure or each.cause_to_mask)]
        rewards = [result["reward"] for result in results if not is_masked(result)]
        return Counter(
            {
                "rows": len(self._shipped.examples("example.jsonl")),
                "rollouts": len(played.rollouts),
                "calls": sum(len(each.calls) for each in played.rollouts),
                "scored": len(rewards),
                "non-zero": sum(reward != 0 for reward in rewards),
                "key metrics": len(played.metrics.get("key_metrics", ())),
            }
        )

    def _differs(self, *details):
        return Outcome(self._shipped.name, DIFFERS, "", list(details))


def _manner(kind, shipped):
    manner = agent.MANNERS[kind]
    if manner.calls == "mcp" and not shipped.settings.get("expose_tools_over_mcp"):
        return manner._replace(calls="")
    return manner


def _remarks(direct, by_chance):
    """Whatever an equal server was not held to."""
    if places := sorted({str(each.place[-1]).rpartition("/")[2] for each in by_chance}):
        yield f"varies between direct plays too: {', '.join(places)}"
    for cause, count in Counter(each.cause_to_mask for each in direct.rollouts if each.cause_to_mask).items():
        yield f"{count} masked on purpose: {cause}"
    if failures := [each.failure for each in direct.rollouts if each.failure]:
        yield f"{len(failures)} failed directly, and not scored through us: {failures[0][:120]}"
    if direct.metrics.get("failed"):
        yield "/aggregate_metrics fails both ways"


@contextlib.contextmanager
def _stack():
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Stack(Path(folder))) as stack:
        yield stack


async def _description(url):
    async with aiohttp.ClientSession() as session, session.get(f"{url}/openapi.json") as reply:
        return await reply.json() if reply.ok else {}
