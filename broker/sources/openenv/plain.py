"""An episode of a plain OpenEnv environment: one turn of tool calls, with rewards on its observations.

The reward is made only of numbers that the environment sent. If it sent none, the episode is masked. So it is if the
step that ends it has none: OpenEnv sends NaN and the infinities as null, so that may be a judge that failed.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from broker.episodes import Answer, EpisodeFailed, Kind, Output, Verdict
from broker.sources.openenv.connection import Observation, OpenEnvConnection
from broker.sources.protocol import Episode, parse_arguments
from broker.sources.turns import ENDED

Combine = Callable[[Sequence[float]], float]
COMBINERS: dict[str, Combine] = {"sum": math.fsum, "last": lambda rewards: rewards[-1]}


class NoTools(EpisodeFailed):
    """The environment has only actions of its own, which a model that calls tools cannot take."""


class PlainEpisode(Episode):
    def __init__(self, connection: OpenEnvConnection, combine: Combine) -> None:
        self._connection = connection
        self._combine = combine
        self._rewards: list[float] = []
        self._done = False
        self._ended_unrewarded = False

    async def reset(self, options: dict[str, Any]) -> None:
        seen = await self._connection.reset(options)
        if error := seen.metadata.get("error"):
            raise EpisodeFailed(Kind.DEPLOY_FAILED, f"the environment could not be reset: {error}")
        if seen.done:
            raise EpisodeFailed(Kind.DEPLOY_FAILED, "the environment was done as soon as it was reset.")
        self._note(seen)
        self.tools, seen = await self._connection.list_tools()
        if not self.tools and (error := seen.metadata.get("error")):
            raise EpisodeFailed(Kind.DEPLOY_FAILED, f"the environment could not list its tools: {error}")
        if not self.tools:
            raise NoTools(
                Kind.DEPLOY_FAILED,
                "the environment has no MCP tools, so a model cannot act in it. "
                "Offer its actions as the tools of an MCPEnvironment.",
            )

    async def call(self, tool: str, arguments: bytes) -> Output:
        if self._done:
            return ENDED
        seen = await self._connection.call(tool, parse_arguments(arguments))
        output = seen.output()
        self._note(seen)
        return dataclasses.replace(output, done=self._done)

    async def score(self, answer: Answer) -> Verdict:
        if not self._rewards:
            return Verdict.masked(
                Kind.SCORING_FAILED,
                "the environment gave no reward. It must set `reward` on an observation, if only 0 on the reset's.",
            )
        if self._ended_unrewarded:
            return Verdict.masked(
                Kind.SCORING_FAILED,
                "the step that ended the episode had a reward of NaN, or none. It must have a number, if only 0.",
            )
        return Verdict(self._combine(self._rewards))

    async def close(self) -> None:
        await self._connection.close()

    def _note(self, seen: Observation) -> None:
        self._done = seen.done
        self._ended_unrewarded = seen.done and seen.reward is None
        if seen.reward is not None:
            self._rewards.append(float(seen.reward))
