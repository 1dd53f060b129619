"""A user's class as a source."""

import contextlib
import inspect
import os
from collections.abc import Mapping
from pathlib import Path

from broker.episodes import BrokerError, Catalog, Task
from broker.sandbox.container.engine import open_engine
from broker.sandbox.container.image import build_image, ready_image, save_for_other_hosts
from broker.sandbox.options import SandboxOptions
from broker.sandbox.uplink import require_way_out
from broker.sources.classes.blueprint import Blueprint
from broker.sources.classes.environment import Environment
from broker.sources.classes.episode import ClassEpisode
from broker.sources.classes.mistakes import mistake
from broker.sources.classes.tasks import listed, read_tasks
from broker.sources.protocol import Episode, Source, begun
from broker.sources.python.seeding import seeded
from broker.sources.terminal.hidden_tests import MOST_RUNS
from broker.sources.terminal.terminal import Machine

_TESTS_FOR_A_SCORE = 2
"""That many may take all their time before the broker's own timeout begins."""


class ClassSource(Source):
    def __init__(self, owner: type[Environment], options: SandboxOptions, scratch: Path, broker_host: str) -> None:
        self._owner = owner
        self._folder = Path(inspect.getfile(owner)).absolute().parent
        self._options = options
        self._scratch = scratch.resolve()
        self._broker_host = broker_host
        self._machine: Machine | None = None
        self._cleanup = contextlib.AsyncExitStack()

    async def open(self) -> Catalog:
        owner = self._owner
        self._blueprint = Blueprint(owner)
        with seeded():
            self._splits = read_tasks(owner, self._folder)
        tasks = [listed(owner, split, *each) for split, found in self._splits.items() for each in enumerate(found)]
        if owner.image:
            self._machine = await self._open_machine(owner.image)
        own_timeout = _TESTS_FOR_A_SCORE * MOST_RUNS * self._options.command_timeout if self._machine else 0
        return Catalog(tasks, toolsets={owner.__name__: self._blueprint.tools}, own_timeout=own_timeout)

    async def start(self, task: Task) -> Episode:
        episode = ClassEpisode(self._blueprint)
        return await begun(
            episode, episode.begin(self._splits[task.split][task.index], self._machine, self._options.command_timeout)
        )

    async def close(self) -> None:
        await self._cleanup.aclose()

    def sandbox_usage(self) -> Mapping[str, int]:
        return self._machine.engine.usage() if self._machine else {}

    async def share_images(self) -> None:
        if not self._machine:
            raise BrokerError(f"{self._owner.__name__} names no image, so there is nothing to build.")
        await save_for_other_hosts(self._machine.image, self._options)

    async def _open_machine(self, origin: str | Path) -> Machine:
        context = self._folder / origin
        if os.path.isfile(context / "Dockerfile"):
            image = await build_image(context, self._options)
        elif isinstance(origin, Path) or origin.startswith((".", "/")):
            raise mistake(
                self._owner, f"there is no {context}/Dockerfile. Make image a folder that has one, or a name."
            )
        else:
            image = await ready_image(origin, self._options)
        require_way_out(self._options)
        engine = await self._cleanup.enter_async_context(open_engine(self._options, self._scratch, self._broker_host))
        return Machine(engine, image, self._options)
