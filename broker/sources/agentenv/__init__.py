"""An AgentEnv bundle as a source, played in the fast lane or through AgentEnv's episode API.

AgentEnv promises nothing between versions, so no module outside this package imports it. Its settings belong to the
whole process, so a process opens one of these.
"""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

from agent_env.bundle import BundleError
from agent_env.store.routing import namespace_routing

from broker.episodes import FAST_LANE, BrokerError, Catalog, Task
from broker.fork import FORK
from broker.sources.agentenv.api_run import ApiRun
from broker.sources.agentenv.bundle import PreparedBundle, locate, scoring_steps
from broker.sources.agentenv.episode import AgentEnvEpisode
from broker.sources.agentenv.poll_relay import PollRelay
from broker.sources.agentenv.run import Run, Setting
from broker.sources.agentenv.sandboxes import Sandboxes
from broker.sources.agentenv.settings import configure
from broker.sources.protocol import Episode, Source
from broker.sources.reward import Reward


class AgentEnvSource(Source):
    def __init__(
        self, source: str, sandbox: str, reward: str, scratch: Path, *, episode_api: bool, sandbox_wait: float
    ) -> None:
        self._source = source
        self._sandbox = sandbox or None
        self._reward = Reward.parse(reward)
        self._scratch = scratch.resolve()
        self._sandboxes = Sandboxes(self._scratch / "sandboxes")
        self._modules = self._scratch / "verifiers"
        self._episode_api = episode_api
        self._setting = Setting(self._sandbox, sandbox_wait, self._sandboxes, self._modules)
        self._relay = PollRelay()
        self._cleanup = AsyncExitStack()

    async def open(self) -> Catalog:
        self._bundle = await asyncio.to_thread(self._prepare)
        async with AsyncExitStack() as cleanup:
            cleanup.enter_context(namespace_routing())
            await cleanup.enter_async_context(self._relay.serving())
            if self._sandbox == FORK:
                from broker.sources.agentenv import forked

                tasks = {task.task_id: self._bundle.original(task) for task in self._bundle.tasks}
                await cleanup.enter_async_context(forked.serving(tasks, self._scratch / "forks"))
            self._cleanup = cleanup.pop_all()
        # Each local deploy starts processes here, and even a remote one starts a proxy server here.
        return Catalog(self._bundle.tasks, heavy=True)

    async def start(self, task: Task) -> Episode:
        original = self._bundle.original(task)
        # A verifier may record further scores beside its own, and those do not make its own ambiguous.
        reward = self._reward if self._reward.weights else Reward(dict.fromkeys(scoring_steps(original), 1.0))
        episode = AgentEnvEpisode(self._run_of(task), reward)
        try:
            await episode.begin()
        except BaseException:
            await episode.close()
            raise
        return episode

    async def close(self) -> None:
        await self._cleanup.aclose()

    def _run_of(self, task: Task) -> Run:
        original = self._bundle.original(task)
        if task.lane != FAST_LANE:
            return ApiRun(original, self._setting, self._relay)
        from broker.sources.agentenv.fast_run import FastRun  # only on a version of AgentEnv that it knows

        return FastRun(original, self._setting)

    def _prepare(self) -> PreparedBundle:
        try:
            folder, id_root = locate(self._source)
            configure(folder, self._scratch, self._sandboxes.root, self._modules)
            if self._sandbox == FORK:
                from broker.sources.agentenv import forked  # it leans on more of AgentEnv than the rest does

                forked.take_over()
            with namespace_routing():
                return PreparedBundle(folder, id_root, self._sandbox, self._reward, episode_api=self._episode_api)
        except BrokerError:
            raise
        except Exception as error:  # preparing runs the bundle's own code, which may raise anything
            told = error.summary if isinstance(error, BundleError) else f"{type(error).__name__}: {error}"
            problem = " ".join(told.split())
            raise BrokerError(
                f'AgentEnv cannot prepare "{self._source}": {problem.rstrip(".")}. Correct that, and try again.'
            ) from error
