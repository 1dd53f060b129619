"""A source's images. There may be thousands, so each is built when it is first asked for, and only a few at a time."""

import asyncio
from collections import OrderedDict
from pathlib import Path

from broker.host.cpu import usable_cores
from broker.sandbox.container.image import Image, build_image, ready_image
from broker.sandbox.options import SandboxOptions

_KEPT = 256
"""Each holds a descriptor, and its place in the cache."""

Origin = str | Path
"""An image's name, or a folder with a Dockerfile."""


class Images:
    def __init__(self, options: SandboxOptions) -> None:
        self._options = options
        self._builders = asyncio.Semaphore(usable_cores())
        self._building: dict[Origin, asyncio.Task[Image]] = {}
        self._kept: OrderedDict[Origin, Image] = OrderedDict()

    async def get(self, origin: Origin, name: str, timeout: float) -> Image:
        """Raises `BrokerError`, which calls a Dockerfile `name`. A build goes on if its callers are cancelled."""
        if origin in self._kept:
            self._kept.move_to_end(origin)
            return self._kept[origin]
        if origin not in self._building:
            self._building[origin] = asyncio.create_task(self._build(origin, name, timeout))
            self._building[origin].add_done_callback(lambda _: self._keep(origin))
        return await asyncio.shield(self._building[origin])

    async def close(self) -> None:
        for build in self._building.values():
            build.cancel()
        await asyncio.gather(*self._building.values(), return_exceptions=True)

    async def _build(self, origin: Origin, name: str, timeout: float) -> Image:
        options = self._options.model_copy(update={"build_timeout": timeout})
        if isinstance(origin, str):
            return await ready_image(origin, options, self._builders)
        return await build_image(origin, options, name=name, builders=self._builders)

    def _keep(self, origin: Origin) -> None:
        build = self._building.pop(origin)
        if not (build.cancelled() or build.exception()):
            self._kept[origin] = build.result()
        if len(self._kept) > _KEPT:
            self._kept.popitem(last=False)
