"""The fast lane: a run that takes AgentEnv's own steps one by one, with no agent, polls or records of the run.

The episode API serves an agent for each run, which speaks for the model. Here the two steps that concern the agent
are done in place. `deploy_agent` notes which environments the model acts in. `prompt_agent` is a turn: it calls those
environments itself, and leaves the reply where verifiers look for it. lanes.py says which tasks that is enough for.
"""

import asyncio
import contextlib
import logging
import uuid
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from typing import Any

from agent_env.env.env import DeployedEnv
from agent_env.store.routing import run_scope
from agent_env.task import Task as AgentEnvTask
from agent_env.task.teardown import teardown_run
from agent_env.task_step.context import PromptResponse, TaskStepContext, sandbox_overrides
from agent_env.task_step.task_step import TaskStep
from agent_env.task_step.task_steps.deploy_agent import DeployAgentTaskStep, bound_deployment, live_mcp_url
from agent_env.task_step.task_steps.prompt_agent import PromptAgentTaskStep
from agent_env.task_step.task_steps.verifiers import run_context

from broker.episodes import Kind, Output, Tool
from broker.sources.agentenv import records
from broker.sources.agentenv.run import Run, Setting, Turn, failure
from broker.sources.agentenv.tool_session import ToolSession, ToolSessionError
from broker.sources.agentenv.verifier import Verifier
from broker.sources.python.forked_children import end_if_fork

log = logging.getLogger(__name__)


class _FastTurn(Turn):
    """As through the episode API, it has MCP sessions of its own, which end with it."""

    def __init__(self, step: PromptAgentTaskStep, system_prompt: str | None, urls: dict[str, str]) -> None:
        self.prompt = step.prompt or ""
        self.system_prompt = system_prompt
        self.step = step
        self.reply = ""
        self.sessions: dict[str, ToolSession] = {}
        """By environment."""
        self._urls = urls
        self._offered_by: dict[str, ToolSession] = {}
        self._cleanup = AsyncExitStack()
        self._calls = 0
        self._began = self._ended = datetime.now(UTC)

    async def list_tools(self) -> list[Tool]:
        tools = []
        try:
            for env_id, url in self._urls.items():
                session = await self._cleanup.enter_async_context(ToolSession(url))
                self.sessions[env_id] = session
                for tool in await session.list_tools():
                    if tool.name in self._offered_by:
                        raise ToolSessionError(f'the tool "{tool.name}" is offered twice')
                    self._offered_by[tool.name] = session
                    tools.append(tool)
        except ToolSessionError as error:
            raise failure(Kind.ENVIRONMENT_ERROR, "listing the tools", error) from error
        return tools

    async def call(self, tool: str, arguments: dict[str, Any]) -> Output:
        self._calls += 1
        try:
            return await self._offered_by[tool].call(tool, arguments)
        except ToolSessionError as error:
            raise failure(Kind.LOST, f'the call to "{tool}"', error) from error

    async def end(self, reply: str) -> None:
        self.reply = reply
        self._ended = datetime.now(UTC)
        await self.close()

    async def close(self) -> None:
        self.sessions.clear()
        await self._cleanup.aclose()

    def response(self) -> PromptResponse:
        return PromptResponse(
            prompt_id=self.step.prompt_id,
            response=self.reply,
            prompt_text=self.prompt,
            tool_call_count=self._calls,
            agent_name=self.step.agent_name,
            step_id=self.step.id,
        )

    def conversation(self) -> run_context.Run:
        """What AgentEnv would read back from its store, for a verifier that asks for `run`."""
        asked = ({"kind": "text", "text": self.prompt},)
        usage = {"data": {"usage": {"tool_call_count": self._calls}}, "kind": "data"}
        answered = ({"kind": "text", "text": self.reply}, usage)
        message = run_context.Message(1, "user", self.prompt, self._began, self.step.user_agent_name, parts=asked)
        reply = run_context.Message(1, "agent", self.reply, self._ended, self.step.agent_name, parts=answered)
        return run_context.Run(_turns=(run_context.Turn(1, message, reply),), _logs=("user_agent",))


class FastRun(Run):
    def __init__(self, task: AgentEnvTask, setting: Setting) -> None:
        super().__init__(task, setting)
        self._steps = map(self._as_played, task.steps)
        self._turns: list[_FastTurn] = []
        self._urls: dict[str, str] = {}
        """Of the environments that the model acts in."""
        self._system_prompt: str | None = None

    async def start(self) -> None:
        self._context.instance_id = uuid.uuid4().hex
        self._context.metadata["run_group_id"] = uuid.uuid4().hex
        if self._setting.sandbox:
            self._context.metadata["user_overrides"] = sandbox_overrides(self._setting.sandbox)
        await self._cleanup.enter_async_context(self._setting.sandboxes.swept())
        self._cleanup.push_async_callback(self._tear_down)

    async def next_turn(self) -> Turn | None:
        self._context.prompt_responses = [turn.response() for turn in self._turns]
        for step in self._steps:
            if isinstance(step, PromptAgentTaskStep):
                return self._open_turn(step)
            # In a task of its own, as AgentEnv runs it, so that what one step sets in its context stays there.
            await asyncio.create_task(self._take(step))
        await self.check_alive()  # a verifier may well give a dead environment a score of 0
        return None

    def _open_turn(self, step: PromptAgentTaskStep) -> Turn:
        if step.system_prompt is not None:
            self._system_prompt = step.system_prompt
        turn = _FastTurn(step, self._system_prompt, self._urls)
        self._cleanup.push_async_callback(turn.close)
        self._turns.append(turn)
        self._deployed = True
        return turn

    async def _take(self, step: TaskStep) -> None:
        try:
            with run_scope(self._task.id):
                if isinstance(step, DeployAgentTaskStep):
                    self._seat_model(step)
                else:
                    await step.execute(self._context)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            end_if_fork(error)
            failed = self._blame(step.id, step.type, f"{type(error).__name__}: {error}")
            if step.fail_task_on_error or not self._is_fair_without(step.type):
                raise failed from error
            log.warning("%s, and its task says to carry on", failed.failure.reason)

    def _seat_model(self, step: DeployAgentTaskStep) -> None:
        self._system_prompt = step.system_prompt or None
        for env_id in step.env_ids:
            deployed = bound_deployment(self._context, env_id, env_step_id=step.env_step_id, step_id=step.id)
            self._urls[env_id] = str(deployed.mcp_url) if deployed else live_mcp_url(env_id)

    def _as_played(self, step: TaskStep) -> TaskStep:
        played = super()._as_played(step)
        if isinstance(played, Verifier):
            played.load_run = self._conversation_of
        return played

    async def _conversation_of(self, _: TaskStepContext, response: PromptResponse | None) -> run_context.Run:
        for turn in self._turns:
            if response and turn.step.id == response.step_id:
                return turn.conversation()
        return run_context.Run(_logs=("user_agent",))

    async def _probe(self, env: DeployedEnv) -> None:
        """The open turn's session is the cheaper to ask. If it fails, it may only have expired."""
        session = self._turns[-1].sessions.get(env.env_id) if self._turns else None
        if session:
            with contextlib.suppress(ToolSessionError):
                await session.list_tools()
                return
        await super()._probe(env)

    async def _tear_down(self) -> None:
        report = await teardown_run(self._context)
        for sandbox in report.still_up:
            log.warning("sandbox %s may still be up", sandbox.sandbox_id)
        await asyncio.to_thread(records.prune_deployments, self._context)
