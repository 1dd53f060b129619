"""An episode of a plain OpenEnv environment: one turn of tool calls or actions, with rewards on its observations.

The reward is made only of numbers that the environment sent. The episode is masked if the step that ends it has none:
OpenEnv sends NaN and the infinities as null, so that may be a judge that failed. One that has not ended, and has had no
reward, has earned 0, or a model could choose a mask by doing nothing. Only where a step can list tools, as in an
ordinary `MCPEnvironment`, is that a mask: most of those never give a reward at all.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from broker.episodes import MAX_REASON_LENGTH, Answer, EpisodeFailed, Kind, Output, Tool, Verdict
from broker.rows.first_observation import observe_tool
from broker.sources.forwarding.calls import ENDED, shallow_arguments
from broker.sources.openenv.actions import STEP, Actions
from broker.sources.openenv.blame import is_the_actions_fault
from broker.sources.openenv.connection import (
    SESSION_ENDED,
    MessageTooLarge,
    OpenEnvConnection,
    ServerError,
    tool_call,
)
from broker.sources.openenv.listing import Listing
from broker.sources.openenv.observation import Observation
from broker.sources.openenv.opening import Opening
from broker.sources.openenv.session_watch import SessionWatch, WatchedSession
from broker.sources.protocol import BadArguments, Episode

Combine = Callable[[Sequence[float]], float]
COMBINERS: dict[str, Combine] = {"sum": math.fsum, "last": lambda rewards: rewards[-1]}

# An `MCPEnvironment` that its server has closed gives this as a tool's own error.
_CLOSED = "MCP client is not available; environment is closed"


class NoTools(EpisodeFailed):
    """The environment offers nothing that a model could call."""


@dataclass
class PlainServer:
    """What the episodes of one server share."""

    combine: Combine
    actions: Actions | None = None
    watch: SessionWatch = field(default_factory=SessionWatch)
    listing: Listing = field(default_factory=Listing)


class PlainEpisode(Episode):
    """Subclasses say how tools are found and called."""

    def __init__(self, connection: OpenEnvConnection, server: PlainServer) -> None:
        self._connection = connection
        self._server = server
        self._session: WatchedSession | None = None
        self._observe: Tool | None = None
        self._first_observation = ""
        self._rewards: list[float] = []
        self._needs_a_reward = False
        self._done = False
        self._ended_unrewarded = False

    async def reset(self, opening: Opening) -> None:
        self._session = await self._server.watch.watch(self._connection)
        seen = await self._connection.reset(opening.options)
        if error := seen.metadata.get("error"):
            raise EpisodeFailed(Kind.DEPLOY_FAILED, f"the environment could not be reset: {error}")
        if seen.done:
            raise EpisodeFailed(
                Kind.DEPLOY_FAILED, f"the environment was done as soon as it was reset: {seen.as_text():.1000}"
            )
        if opening.digest:
            opening.check(seen.as_text())
        self._note(seen)
        self.tools = await self._find_tools()
        if opening.offers_observe:
            self._first_observation = seen.as_text()
            self._observe = observe_tool(self.tools)
            self.tools = [self._observe, *self.tools]

    async def call(self, tool: str, arguments: bytes) -> Output:
        if self._done:
            return ENDED
        if self._observe and tool == self._observe.name:
            return Output(self._first_observation)
        try:
            output = await self._run(tool, shallow_arguments(arguments))
        except MessageTooLarge:
            raise self._ending_mistake("The arguments are larger than the environment takes") from None
        except ServerError as error:
            if error.code != SESSION_ENDED:
                await self._raise_if_closed()
            raise
        await self._raise_if_closed()
        return replace(output, done=self._done)

    async def score(self, answer: Answer) -> Verdict:
        if self._needs_a_reward and not self._rewards:
            return Verdict.masked(
                Kind.SCORING_FAILED,
                "the environment gave no reward. It must set `reward` on an observation, if only 0 on the reset's.",
            )
        if self._ended_unrewarded:
            return Verdict.masked(
                Kind.SCORING_FAILED,
                "the step that ended the episode had a reward of NaN, or none. It must have a number, if only 0.",
            )
        return Verdict(self._server.combine(self._rewards or [0.0]))

    async def close(self) -> None:
        await self._connection.close()

    @abstractmethod
    async def _find_tools(self) -> list[Tool]: ...

    @abstractmethod
    async def _run(self, tool: str, arguments: dict[str, Any]) -> Output: ...

    async def _step(self, action: dict[str, Any]) -> Observation:
        try:
            seen = await self._connection.step(action)
        except ServerError as error:
            actions = self._server.actions
            if not (actions and await is_the_actions_fault(error, action, actions, self._connection)):
                raise
            if error.code == SESSION_ENDED:
                raise self._ending_mistake("The action is not valid") from None
            raise BadArguments(f"The action is not valid: {error.said:.{MAX_REASON_LENGTH}}") from None
        self._note(seen)
        return seen

    async def _raise_if_closed(self) -> None:
        if self._session:
            await self._session.raise_if_closed()

    def _ending_mistake(self, mistake: str) -> BadArguments:
        """The server has hung up on it. The episode keeps what it has earned, as if the model had stopped there."""
        self._done = True
        return BadArguments(f"{mistake}, and that has ended the episode. Call no more tools.")

    def _note(self, seen: Observation) -> None:
        self._done = seen.done
        self._ended_unrewarded = seen.done and seen.reward is None
        if seen.reward is not None:
            self._rewards.append(float(seen.reward))


class ToolEpisode(PlainEpisode):
    """The environment's actions are MCP's. A call goes as a step, since only a step has a reward."""

    async def _find_tools(self) -> list[Tool]:
        if self._server.actions is None:
            await self._require_mcp()
        tools, seen = await self._server.listing.tools(self._connection)
        self._needs_a_reward = self._server.listing.has_a_step
        if tools:
            return tools
        if error := seen.metadata.get("error") or seen.fields.get("error"):
            raise EpisodeFailed(Kind.DEPLOY_FAILED, f"the environment could not list its tools: {error}")
        raise NoTools(
            Kind.DEPLOY_FAILED,
            "the environment has neither MCP tools nor actions of its own, so a model cannot act in it. "
            "Give it tools, or give create_app its action class.",
        )

    async def _require_mcp(self) -> None:
        tools, _ = await self._connection.list_tools_by_rpc()
        if not tools:
            raise NoTools(
                Kind.DEPLOY_FAILED,
                "the environment has no MCP tools, and GET /schema does not describe its actions. "
                "Give its action, observation and state classes only fields that have a JSON schema.",
            )

    async def _run(self, tool: str, arguments: dict[str, Any]) -> Output:
        seen = await self._step(tool_call(tool, arguments))
        match seen.fields.get("error"):
            case {"message": said} if said == _CLOSED:  # a tool may have repeated the model's words
                tools, _ = await self._server.listing.tools(self._connection)
                if not tools:
                    raise self._connection.closed_by_server()
        return seen.output()


class ActionEpisode(PlainEpisode):
    """The environment has actions of its own, which `step` takes. It may have MCP tools too, which no step reaches."""

    async def _find_tools(self) -> list[Tool]:
        assert self._server.actions
        tools, _ = await self._connection.list_tools_by_rpc()
        return [self._server.actions.step_tool, *(tool for tool in tools if tool.name != STEP)]

    async def _run(self, tool: str, arguments: dict[str, Any]) -> Output:
        if tool != STEP:
            return await self._call_by_rpc(tool, arguments)
        seen = await self._step(arguments)
        return Output(seen.as_text())

    async def _call_by_rpc(self, tool: str, arguments: dict[str, Any]) -> Output:
        answer = await self._connection.rpc("tools/call", name=tool, arguments=arguments)
        if "error" not in answer:
            return Observation({"result": answer.get("result")}).output()
        tools, _ = await self._connection.list_tools_by_rpc()
        if not tools:
            raise self._connection.closed_by_server()
        return Output(answer["error"]["message"], is_error=True)
