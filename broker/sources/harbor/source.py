"""A folder of Harbor's tasks as a source. It opens without building or starting any."""

import asyncio
import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from broker.console.text import counted
from broker.episodes import EVERY_SPLIT, BrokerError, Catalog, EpisodeFailed, Kind, Task
from broker.host.cpu import usable_cores
from broker.sandbox.container.engine import open_engine
from broker.sandbox.container.image import Image, save_for_other_hosts
from broker.sandbox.options import SandboxOptions
from broker.sandbox.uplink import require_way_out
from broker.sources.harbor.episode import TOOLSETS, HarborEpisode, toolset_of
from broker.sources.harbor.listing import read_splits
from broker.sources.harbor.stage import SET_UP_TIMEOUT
from broker.sources.harbor.task import HarborTask
from broker.sources.protocol import Source, begun
from broker.sources.reward import Reward
from broker.sources.terminal.hidden_tests import MOST_RUNS
from broker.sources.terminal.images import Images
from broker.sources.terminal.terminal import Machine


class HarborSource(Source):
    splits: dict[str, list[HarborTask]]

    def __init__(self, folder: Path, reward: str, options: SandboxOptions, scratch: Path, broker_host: str) -> None:
        self.reward = Reward.parse(reward)
        self._folder = folder
        self._options = options
        self._scratch = scratch.resolve()
        self._broker_host = broker_host
        self._images = Images(options)
        self._cleanup = contextlib.AsyncExitStack()

    async def open(self) -> Catalog:
        try:
            self.splits = await asyncio.to_thread(read_splits, self._folder)
        except OSError as error:
            raise BrokerError(f"cannot read {error.filename}: {error.strerror}. Check the path.") from None
        steps = [step for task in self.splits[EVERY_SPLIT] for step in task.steps]
        calls_out = any("public" in (step.network, step.tests_network) for step in steps)
        options = self._options if calls_out else self._options.model_copy(update={"network": "none"})
        require_way_out(options)
        self._engine = await self._cleanup.enter_async_context(open_engine(options, self._scratch, self._broker_host))
        self._cleanup.push_async_callback(self._images.close)
        tasks = [
            Task(split, index, task.name, task.steps[0].instruction, toolset=toolset_of(task), turns=len(task.steps))
            for split, listed in self.splits.items()
            for index, task in enumerate(listed)
        ]
        return Catalog(tasks, toolsets=TOOLSETS, own_timeout=max(map(self._longest_wait, self.splits[EVERY_SPLIT])))

    async def start(self, task: Task) -> HarborEpisode:
        try:
            return await self.play(self.splits[task.split][task.index])
        except BrokerError as error:
            raise EpisodeFailed(Kind.DEPLOY_FAILED, str(error)) from None

    async def play(self, task: HarborTask) -> HarborEpisode:
        """Raises `BrokerError` if its image cannot be built."""
        episode = HarborEpisode(task, await self._machine(task), self.reward, self._options.command_timeout)
        return await begun(episode, episode.begin())

    async def close(self) -> None:
        await self._cleanup.aclose()

    def sandbox_usage(self) -> Mapping[str, int]:
        return self._engine.usage()

    async def share_images(self) -> None:
        """One that fails keeps no other from being built."""
        waiting = iter(self.splits[EVERY_SPLIT])
        failures: list[BrokerError] = []

        async def share_in_turn() -> None:
            for task in waiting:
                try:
                    await save_for_other_hosts(await self._image(task), self._options)
                except BrokerError as error:
                    failures.append(error)

        await asyncio.gather(*(share_in_turn() for _ in range(usable_cores())))
        if failures:
            others = f"`check --all` lists all {len(failures)}, and the other images are built"
            raise BrokerError(f"{counted(len(failures), 'task')} did not build. {failures[0]} {others}.")

    async def _machine(self, task: HarborTask) -> Machine:
        environment = task.config.environment
        image = await self._image(task)
        workdir = os.path.join(image.workdir, environment.workdir) if environment.workdir else image.workdir
        own_limits = {
            "sandbox_memory": environment.memory_mb or environment.memory,
            "sandbox_disk": environment.storage_mb or environment.storage,
        }
        return Machine(
            self._engine,
            replace(image, workdir=workdir, variables={**image.variables, **task.variables}),
            self._options.model_copy(update={name: most for name, most in own_limits.items() if most}),
            has_network=task.steps[0].network == "public",
        )

    async def _image(self, task: HarborTask) -> Image:
        origin = task.config.environment.docker_image or task.context
        return await self._images.get(origin, f"{task.name}/environment/Dockerfile", self._build_timeout(task))

    def _build_timeout(self, task: HarborTask) -> float:
        """The task's, unless the user has given one for this host."""
        is_given = "build_timeout" in self._options.model_fields_set
        return self._options.build_timeout if is_given else task.config.environment.build_timeout_sec

    def _longest_wait(self, task: HarborTask) -> float:
        """Were the broker's timeout to come first, a model could get a mask by making the tests hang."""
        scoring = sum(MOST_RUNS * step.tests_timeout for step in task.steps) + SET_UP_TIMEOUT * (len(task.steps) - 1)
        return max(self._build_timeout(task), self._options.command_timeout, scoring)
