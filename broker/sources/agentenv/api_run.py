"""A run through AgentEnv's episode API, which plays any task that can be played at all.

The run is of a copy of the task, with a step added at each end. The first hands us the run's context. The last checks
that the environments outlived the verifiers, since a verifier may well give a dead one a score of 0.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any, cast

import httpx
from agent_env.task import EpisodeError, EpisodeSpec
from agent_env.task import Task as AgentEnvTask
from agent_env.task.episode import Episode as StartedRun
from agent_env.task.episode import Turn as ProxiedTurn
from agent_env.task_step.context import TaskStepContext
from agent_env.task_step.task_step import TaskStep
from agent_env.task_step.task_steps.prompt_agent import PromptAgentTaskStep

from broker.episodes import EpisodeFailed, Kind, Output, Tool
from broker.sources.agentenv import records
from broker.sources.agentenv.patches import polls_held
from broker.sources.agentenv.run import Run, Setting, Turn, failure
from broker.sources.agentenv.tool_session import as_tool
from broker.sources.content import output_from_blocks
from broker.sources.protocol import BadArguments

_NO_DEADLINE_SECONDS = 30 * 24 * 3600  # the broker's timeouts end a slow turn or call, and AgentEnv's must not
_HELD_POLL_SECONDS = 0.01
_UNHELD_POLL_SECONDS = 0.25
_ABANDON_SECONDS = 20
"""For AgentEnv to end the turns of a failed run. It misses one that was still opening, whose polls then fail."""


class _Hook(TaskStep):
    type = "episode_broker_hook"

    def __init__(self, name: str, action: Callable[[TaskStepContext], Awaitable[None]]) -> None:
        super().__init__(f"episode-broker-{name}", None)
        self._action = action

    async def execute(self, context: TaskStepContext) -> TaskStepContext:
        await self._action(context)
        return context


class _Prompt(PromptAgentTaskStep):
    """A turn that the model may take its time over, and whose end is noticed soon."""

    run: "ApiRun"

    async def execute(self, context: TaskStepContext) -> TaskStepContext:
        in_process = (agent for agent in context.deployed_agents if not agent.sandbox_id)
        held = next((agent.a2a_url for agent in in_process if agent.agent_name == self.agent_name), None)
        # The interval also paces a simulated user's polls and a live trajectory's, and those are not held.
        quick = held and self.max_conversation_turns == 1 and not self.live_trajectory
        interval = _HELD_POLL_SECONDS if quick else _UNHELD_POLL_SECONDS
        self.poll_interval_seconds = interval  # type: ignore[assignment]  # it is only ever slept for
        self.timeout_seconds = _NO_DEADLINE_SECONDS
        self.trajectory_output_prefix = self.trajectory_output_prefix or records.trajectory_prefix(context)
        with polls_held(held, self.run.until_turn_over) if held else nullcontext():
            return await super().execute(context)


class _ApiTurn(Turn):
    def __init__(self, turn: ProxiedTurn) -> None:
        self.prompt = turn.prompt
        self.system_prompt = turn.system_prompt
        self._turn = turn

    async def list_tools(self) -> list[Tool]:
        try:
            # The client holds nothing open, so the task that enters it need not be the one that calls it.
            async with self._turn.tools(timeout=_NO_DEADLINE_SECONDS) as self._client:
                return list(map(as_tool, self._client.list()))
        except (EpisodeError, httpx.HTTPError) as error:
            raise failure(Kind.ENVIRONMENT_ERROR, "listing the tools", error) from error

    async def call(self, tool: str, arguments: dict[str, Any]) -> Output:
        try:
            result = await self._client.call(tool, arguments)
        except (EpisodeError, httpx.HTTPError) as error:
            if isinstance(error, EpisodeError) and tool == "bash" and not isinstance(arguments.get("command"), str):
                raise BadArguments('"command" must be a string.') from None
            raise failure(Kind.LOST, f'the call to "{tool}"', error) from error
        return output_from_blocks(result.content, is_error=result.isError)

    async def end(self, reply: str) -> None:
        await self._turn.end(reply)


class ApiRun(Run):
    def __init__(self, task: AgentEnvTask, setting: Setting) -> None:
        super().__init__(task, setting)
        self._turn_over = asyncio.Event()
        self._polls_end_at = math.inf

    async def start(self) -> None:
        first = _Hook("first", self._watch)
        last = _Hook("last", lambda _: self.check_alive())
        steps = [first, *map(self._as_played, self._task.steps), last]
        spec = EpisodeSpec.from_task(AgentEnvTask(id=self._task.id, version=self._task.version, steps=steps))
        await self._cleanup.enter_async_context(self._setting.sandboxes.swept())
        # Starting takes a moment, and if it were cancelled we would never learn which run's records to remove.
        starting = asyncio.create_task(spec.start(sandbox=self._setting.sandbox))
        self._cleanup.push_async_callback(self._tear_down, starting)
        self._started = await asyncio.shield(starting)

    async def next_turn(self) -> Turn | None:
        self._turn_over.set()
        try:
            turn = await self._started.next_turn()
        except EpisodeFailed:
            raise
        except Exception as error:
            for step in self._failed_steps():
                if step["is_fatal"]:
                    raise self._blame_recorded(step) from error
            raise failure(Kind.ENVIRONMENT_ERROR, "the run", error) from error
        for step in self._failed_steps():
            if not self._is_fair_without(step["step_type"]):
                raise self._blame_recorded(step)
        self._turn_over.clear()
        self._deployed = True
        return _ApiTurn(turn) if turn else None

    async def until_turn_over(self) -> None:
        await self._turn_over.wait()
        if time.monotonic() > self._polls_end_at:
            raise EpisodeError("the episode was closed")

    async def _tear_down(self, starting: Awaitable[StartedRun]) -> None:
        started = await starting
        if any(step["is_fatal"] for step in self._failed_steps()):  # `abandon` would then wait for a held poll
            self._polls_end_at = time.monotonic() + _ABANDON_SECONDS
            self._turn_over.set()
        await started.abandon("the episode was closed")
        await asyncio.to_thread(records.prune_run, started.id, self._context)

    async def _watch(self, context: TaskStepContext) -> None:
        self._context = context

    def _as_played(self, step: TaskStep) -> TaskStep:
        if type(step) is not PromptAgentTaskStep:
            return super()._as_played(step)
        prompt = cast(_Prompt, _Prompt.from_dict(step.to_dict()))
        prompt.run = self
        return prompt

    def _failed_steps(self) -> list[dict[str, Any]]:
        return list(self._context.metadata.get("failed_steps") or ())

    def _blame_recorded(self, failed: dict[str, Any]) -> EpisodeFailed:
        return self._blame(failed["step_id"], failed["step_type"], f"{failed['error_type']}: {failed['error']}")
