"""One AgentEnv run of a task, watched so that a failure never passes for a score.

The run is of a copy of the task, with a step added at each end. The first hands us the run's context. The last checks
that the environments outlived the verifiers, since a verifier may well give a dead one a score of 0.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, cast

import httpx
from agent_env.providers.sandbox_providers.sandbox_provider import sandbox_request_headers_for_url
from agent_env.task import EpisodeSpec
from agent_env.task import Task as AgentEnvTask
from agent_env.task.episode import Episode as StartedRun
from agent_env.task.episode import Turn
from agent_env.task_step.context import TaskStepContext
from agent_env.task_step.task_step import TaskStep
from agent_env.task_step.task_steps.prompt_agent import PromptAgentTaskStep
from agent_env.task_step.task_steps.teardown_sandboxes import TORN_DOWN_KEY
from agent_env.task_step.task_steps.verifiers.env_outcome_verifier import EnvOutcomeVerifierTaskStep
from agentenv_protocol import ToolSession, ToolSessionError  # type: ignore[import-untyped]

from broker.episodes import EpisodeFailed, Kind
from broker.sources.agentenv import records
from broker.sources.agentenv.bundle import scoring_steps
from broker.sources.agentenv.poll_relay import PollRelay
from broker.sources.agentenv.sandboxes import Sandboxes
from broker.sources.agentenv.verifier import Verifier

NO_DEADLINE_SECONDS = 30 * 24 * 3600  # the broker's timeouts end a slow turn or call, and AgentEnv's must not
_HELD_POLL_SECONDS = 0.01
_UNHELD_POLL_SECONDS = 0.25
_PROBE_SECONDS = 60
_DEPLOYS = ("deploy_env", "deploy_sandbox", "episode_agent")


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

    run: "Run"

    async def execute(self, context: TaskStepContext) -> TaskStepContext:
        held = await self.run.hold_polls(self.agent_name)
        # The interval also paces a simulated user's polls and a live trajectory's, and those are not held.
        quick = held and self.max_conversation_turns == 1 and not self.live_trajectory
        interval = _HELD_POLL_SECONDS if quick else _UNHELD_POLL_SECONDS
        self.poll_interval_seconds = interval  # type: ignore[assignment]  # it is only ever slept for
        self.timeout_seconds = NO_DEADLINE_SECONDS
        self.trajectory_output_prefix = self.trajectory_output_prefix or records.trajectory_prefix(context)
        return await super().execute(context)


class Run:
    def __init__(self, task: AgentEnvTask, relay: PollRelay, sandboxes: Sandboxes, modules: Path) -> None:
        self._task = task
        self._relay = relay
        self._sandboxes = sandboxes
        self._modules = modules
        self._context = TaskStepContext()
        self._cleanup = AsyncExitStack()
        self._turn_over = asyncio.Event()
        self._relayed = False
        self._deployed = False

    async def start(self, sandbox: str | None) -> None:
        steps = [_Hook("first", self._watch), *map(self._played, self._task.steps), _Hook("last", self.check_alive)]
        spec = EpisodeSpec.from_task(AgentEnvTask(id=self._task.id, version=self._task.version, steps=steps))
        await self._cleanup.enter_async_context(self._sandboxes.swept())
        # Starting takes a moment, and if it were cancelled we would never learn which run's records to remove.
        starting = asyncio.create_task(spec.start(sandbox=sandbox))
        self._cleanup.push_async_callback(self._tear_down, starting)
        self._started = await asyncio.shield(starting)

    async def next_turn(self) -> Turn | None:
        """The next turn, or None once the run has been scored and torn down."""
        self._turn_over.set()
        try:
            turn = await self._started.next_turn()
        except EpisodeFailed:
            raise
        except Exception as error:
            for step in self._failed_steps():
                if step["is_fatal"]:
                    raise self._blame(step) from error
            raise self.failure(Kind.ENVIRONMENT_ERROR, "the run", error) from error
        # A task may tell AgentEnv to carry on past a failed step. Past one of these, the model had no fair try.
        for step in self._failed_steps():
            if step["step_type"] in (*_DEPLOYS, "prompt_agent"):
                raise self._blame(step)
        self._turn_over.clear()
        self._deployed = True
        return turn

    async def scores(self) -> dict[str, float]:
        """The finished run's scores by step, with NaN for one that AgentEnv made up."""
        scores: dict[str, float] = await self._started.result()
        verifications = self._context.metadata.get("verifications") or {}
        for step in self._task.steps:
            if step.id in scores and _unsound(verifications.get(getattr(step, "verifier_id", None), {})):
                scores[step.id] = math.nan
        return scores

    async def check_alive(self, context: TaskStepContext | None = None) -> None:
        """Raises `Kind.LOST` unless every environment that the model or a verifier uses lists its tools."""
        context = context or self._context
        used = {env for step in self._task.steps for env in getattr(step, "env_ids", None) or ()}
        used |= {step.env_id for step in self._task.steps if isinstance(step, EnvOutcomeVerifierTaskStep)}
        torn_down = context.metadata.get(TORN_DOWN_KEY) or ()
        for env in context.deployed_envs:
            if env.env_id in used and env.mcp_url and getattr(env, "sandbox_id", None) not in torn_down:
                # The look-up costs as much as the probe itself, and only a remote sandbox asks for headers.
                local = env.mcp_url.startswith("http://127.0.0.1:")
                headers = None if local else sandbox_request_headers_for_url(env.mcp_url)
                try:
                    async with ToolSession(mcp_url=env.mcp_url, headers=headers, timeout=_PROBE_SECONDS) as session:
                        await session.list_tools()
                except (httpx.HTTPError, ToolSessionError, TimeoutError) as error:
                    name = env.env_id.rpartition("/")[2]
                    raise self.failure(Kind.LOST, f'reaching environment "{name}"', error) from error

    async def hold_polls(self, agent_name: str) -> bool:
        """Sends AgentEnv's polls of the played agent through the relay, unless the agent is in a sandbox."""
        for agent in self._context.deployed_agents:
            if agent.agent_name == agent_name and agent.a2a_url and not (agent.sandbox_id or self._relayed):
                self._relayed = True
                route = self._relay.route(agent.a2a_url, self._turn_over)
                agent.a2a_url = await self._cleanup.enter_async_context(route)
        return self._relayed

    @staticmethod
    def failure(kind: Kind, what: str, error: Exception) -> EpisodeFailed:
        return EpisodeFailed(kind, f"{what} failed: {type(error).__name__}: {error}")

    async def close(self) -> None:
        """Releases everything, and waits for that even when cancelled, since nobody else would."""
        closing = asyncio.create_task(self._cleanup.aclose())
        try:
            await asyncio.shield(closing)
        except asyncio.CancelledError:
            await asyncio.wait([closing])
            raise

    async def _tear_down(self, starting: Awaitable[StartedRun]) -> None:
        started = await starting
        await started.abandon("the episode was closed")
        await asyncio.to_thread(records.prune, started.id, self._context)

    async def _watch(self, context: TaskStepContext) -> None:
        self._context = context

    def _played(self, step: TaskStep) -> TaskStep:
        if type(step) is EnvOutcomeVerifierTaskStep:
            verifier = cast(Verifier, Verifier.from_dict(step.to_dict()))
            verifier.modules = self._modules
            return verifier
        if type(step) is not PromptAgentTaskStep:
            return step
        prompt = cast(_Prompt, _Prompt.from_dict(step.to_dict()))
        prompt.run = self
        return prompt

    def _failed_steps(self) -> list[dict[str, Any]]:
        return list(self._context.metadata.get("failed_steps") or ())

    def _blame(self, failed: dict[str, Any]) -> EpisodeFailed:
        if failed["step_id"] in scoring_steps(self._task):
            kind = Kind.SCORING_FAILED
        elif failed["step_type"] in _DEPLOYS or not self._deployed:
            kind = Kind.DEPLOY_FAILED
        else:
            kind = Kind.ENVIRONMENT_ERROR
        return EpisodeFailed(kind, f'step "{failed["step_id"]}" failed: {failed["error_type"]}: {failed["error"]}')


def _unsound(verification: dict[str, Any]) -> bool:
    """AgentEnv clamps a weighted average with a NaN in it to 1."""
    return any(
        isinstance(value, float) and not math.isfinite(value)
        for row in verification.get("results") or ()
        if isinstance(row, dict)
        for value in (row.get("score"), row.get("weight"))
    )
