"""One run of a task, in either lane, watched so that a failure never passes for a score.

A lane takes the task's steps in order and stops at each turn. What a failed step means, whether the environments are
alive and which scores are real is decided here, so that the lanes cannot come to differ in it.
"""

import asyncio
import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from agent_env.env.env import DeployedEnv
from agent_env.task import Task as AgentEnvTask
from agent_env.task_step.context import TaskStepContext
from agent_env.task_step.task_step import TaskStep
from agent_env.task_step.task_steps.teardown_sandboxes import TORN_DOWN_KEY
from agent_env.task_step.task_steps.verifiers.env_outcome_verifier import EnvOutcomeVerifierTaskStep

from broker.episodes import EpisodeFailed, Kind, Output, Tool
from broker.sources.agentenv.bundle import scoring_steps
from broker.sources.agentenv.grades import scores_by_step
from broker.sources.agentenv.sandboxes import Sandboxes
from broker.sources.agentenv.tool_session import ToolSession, ToolSessionError
from broker.sources.agentenv.verifier import Verifier

_PROBE_SECONDS = 60
_DEPLOYS = ("deploy_env", "deploy_sandbox", "deploy_agent", "episode_agent")


@dataclass(frozen=True)
class Setting:
    """What all runs of a bundle share."""

    sandbox: str | None
    sandbox_wait: float
    """Seconds that are added to the life which a task asks for a sandbox."""
    sandboxes: Sandboxes
    modules: Path
    """Where verifiers are imported from."""
    why_ended: Callable[[str], Awaitable[str]] | None = None
    """Given a sandbox's id. Only our own sandboxes can tell."""


class Turn(ABC):
    prompt: str
    system_prompt: str | None

    @abstractmethod
    async def list_tools(self) -> list[Tool]:
        """Comes before any call. Raises `EpisodeFailed`."""

    @abstractmethod
    async def call(self, tool: str, arguments: dict[str, Any]) -> Output:
        """Raises `BadArguments`, or `EpisodeFailed` if the tool was not reached."""

    @abstractmethod
    async def end(self, reply: str) -> None: ...


class Run(ABC):
    def __init__(self, task: AgentEnvTask, setting: Setting) -> None:
        self._task = task
        self._setting = setting
        self._context = TaskStepContext()
        self._cleanup = AsyncExitStack()
        self._deployed = False

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def next_turn(self) -> Turn | None:
        """The next turn, or None once the run has been scored."""

    def scores(self) -> dict[str, float]:
        """The finished run's scores by step, with NaN for one that AgentEnv made up."""
        return scores_by_step(self._task.steps, self._context.metadata.get("verifications") or {})

    async def check_alive(self) -> None:
        """Raises `Kind.LOST` unless every environment that the model or a verifier uses lists its tools."""
        used = {env for step in self._task.steps for env in getattr(step, "env_ids", None) or ()}
        used |= {step.env_id for step in self._task.steps if isinstance(step, EnvOutcomeVerifierTaskStep)}
        torn_down = self._context.metadata.get(TORN_DOWN_KEY) or ()
        for env in self._context.deployed_envs:
            if env.env_id in used and env.mcp_url and getattr(env, "sandbox_id", None) not in torn_down:
                try:
                    async with asyncio.timeout(_PROBE_SECONDS):
                        await self._probe(env)
                except (ToolSessionError, TimeoutError) as error:
                    await self.raise_if_ended()
                    raise failure(Kind.LOST, f'reaching environment "{_name_of(env)}"', error) from error

    async def raise_if_ended(self) -> None:
        """After a failure, raises `Kind.LOST` with its real cause, if a sandbox of ours knows that."""
        why_ended = self._setting.why_ended
        for env in self._context.deployed_envs:
            if why_ended and (cause := await why_ended(getattr(env, "sandbox_id", ""))):
                raise EpisodeFailed(Kind.LOST, f'environment "{_name_of(env)}" is gone: {cause}')

    async def close(self) -> None:
        """Releases everything, and waits for that even when cancelled, since nobody else would."""
        closing = asyncio.create_task(self._cleanup.aclose())
        try:
            await asyncio.shield(closing)
        except asyncio.CancelledError:
            await asyncio.wait([closing])
            raise

    async def _probe(self, env: DeployedEnv) -> None:
        assert env.mcp_url
        async with ToolSession(env.mcp_url) as session:
            await session.list_tools()

    def _as_played(self, step: TaskStep) -> TaskStep:
        """The step that runs in the place of the task's own, which other runs share."""
        if type(step) is EnvOutcomeVerifierTaskStep:
            verifier = cast(Verifier, Verifier.from_dict(step.to_dict()))
            verifier.modules = self._setting.modules
            return verifier
        if step.type in _DEPLOYS:
            deploy: Any = copy.copy(step)
            deploy.ttl_seconds = (deploy.ttl_seconds or step.DEFAULT_TTL_SECONDS) + math.ceil(
                self._setting.sandbox_wait
            )
            return cast(TaskStep, deploy)
        return step

    def _is_fair_without(self, step_type: str) -> bool:
        """A task may say to carry on past a failed step. Past some, the model would have had no fair try."""
        return step_type not in (*_DEPLOYS, "prompt_agent")

    def _blame(self, step_id: str, step_type: str, error: str) -> EpisodeFailed:
        if step_id in scoring_steps(self._task):
            kind = Kind.SCORING_FAILED
        elif step_type in _DEPLOYS or not self._deployed:
            kind = Kind.DEPLOY_FAILED
        else:
            kind = Kind.ENVIRONMENT_ERROR
        return EpisodeFailed(kind, f'step "{step_id}" failed: {error}')


def _name_of(env: DeployedEnv) -> str:
    return str(env.env_id.rpartition("/")[2])


def failure(kind: Kind, what: str, error: Exception) -> EpisodeFailed:
    return EpisodeFailed(kind, f"{what} failed: {type(error).__name__}: {error}")
