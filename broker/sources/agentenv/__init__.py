"""An AgentEnv bundle as a source, played in the fast lane or through AgentEnv's episode API.

AgentEnv promises nothing between versions, so no module outside this package imports it. Its settings belong to the
whole process, so a process opens one of these. patches.py lists all that we change in it.
"""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from agent_env.bundle import BundleError
from agent_env.store.routing import namespace_routing
from agent_env.task import Task as AgentEnvTask

from broker.episodes import FAST_LANE, BrokerError, Catalog, Task
from broker.sandbox import CONTAINER, FORK
from broker.sandbox.options import SandboxOptions
from broker.sources.agentenv import patches
from broker.sources.agentenv.api_run import ApiRun
from broker.sources.agentenv.bundle import PreparedBundle, locate, scoring_steps
from broker.sources.agentenv.episode import AgentEnvEpisode
from broker.sources.agentenv.run import Run, Setting
from broker.sources.agentenv.sandboxes import Sandboxes
from broker.sources.agentenv.settings import configure
from broker.sources.agentenv.whereabouts import run_elsewhere
from broker.sources.protocol import Episode, Source, begun
from broker.sources.reward import Reward

if TYPE_CHECKING:
    from broker.sources.agentenv.sandboxed.runtimes import Runtime


class AgentEnvSource(Source):
    def __init__(
        self,
        source: str,
        sandbox: str,
        reward: str,
        scratch: Path,
        *,
        episode_api: bool,
        sandbox_wait: float,
        options: SandboxOptions,
        broker_host: str,
    ) -> None:
        self._source = source
        self._sandbox = sandbox or None
        self._reward = Reward.parse(reward)
        self._scratch = scratch.resolve()
        self._episode_api = episode_api
        self._options = options
        self._broker_host = broker_host
        self._runtime: Runtime | None = None
        sandboxes = Sandboxes(self._scratch / "sandboxes")
        self._setting = Setting(self._sandbox, sandbox_wait, sandboxes, self._scratch / "verifiers")
        self._cleanup = AsyncExitStack()

    async def open(self) -> Catalog:
        self._bundle = await asyncio.to_thread(self._prepare)
        async with AsyncExitStack() as cleanup:
            cleanup.enter_context(namespace_routing())
            tasks = {task.task_id: self._bundle.original(task) for task in self._bundle.tasks}
            if self._sandbox in (FORK, CONTAINER):
                from broker.sources.agentenv.sandboxed import providers

                serving = providers.serving(tasks, self._sandbox, self._options, self._scratch, self._broker_host)
                self._runtime = await cleanup.enter_async_context(serving)
                self._setting = replace(self._setting, why_ended=providers.why_ended)
            elsewhere = not self._runtime and await asyncio.to_thread(run_elsewhere, tasks.values(), self._sandbox)
            self._cleanup = cleanup.pop_all()
        # Each local deploy starts processes here, and even a remote one starts a proxy server here.
        return Catalog(self._bundle.tasks, heavy=True, elsewhere=elsewhere)

    async def start(self, task: Task) -> Episode:
        original = self._bundle.original(task)
        # A verifier may record further scores beside its own, and those do not make its own ambiguous.
        reward = self._reward if self._reward.weights else Reward(dict.fromkeys(scoring_steps(original), 1.0))
        episode = AgentEnvEpisode(self._run_of(original, task.lane), reward)
        return await begun(episode, episode.begin())

    async def close(self) -> None:
        await self._cleanup.aclose()

    def sandbox_usage(self) -> Mapping[str, int]:
        return self._runtime.usage() if self._runtime else {}

    async def share_images(self) -> None:
        if self._runtime:
            await self._runtime.share_images()

    def _run_of(self, original: AgentEnvTask, lane: str) -> Run:
        if lane != FAST_LANE:
            return ApiRun(original, self._setting)
        from broker.sources.agentenv.fast_run import FastRun  # only on a version of AgentEnv that it knows

        return FastRun(original, self._setting)

    def _prepare(self) -> PreparedBundle:
        try:
            folder, id_root = locate(self._source)
            configure(folder, self._scratch, self._setting.sandboxes.root, self._setting.modules)
            if self._sandbox in (FORK, CONTAINER):
                # Here, since it leans on more of AgentEnv than the rest does.
                from broker.sources.agentenv.sandboxed import providers

                providers.take_over(self._sandbox)
            with namespace_routing():
                patches.apply()
                return PreparedBundle(folder, id_root, self._sandbox, self._reward, episode_api=self._episode_api)
        except BrokerError:
            raise
        except Exception as error:  # preparing runs the bundle's own code, which may raise anything
            told = error.summary if isinstance(error, BundleError) else f"{type(error).__name__}: {error}"
            problem = " ".join(told.split())
            raise BrokerError(
                f'AgentEnv cannot prepare "{self._source}": {problem.rstrip(".")}. Correct that, and try again.'
            ) from error
