"""What a sandbox or a helper holds."""

import asyncio
import contextlib


class Resources(contextlib.AsyncExitStack):
    _releasing: asyncio.Task[None] | None = None

    @property
    def is_released(self) -> bool:
        """Or on its way."""
        return self._releasing is not None

    async def release(self) -> None:
        """Any number may ask, and each waits for the one release. It goes on even if they are all cancelled."""
        self._releasing = self._releasing or asyncio.create_task(self.aclose())
        await asyncio.shield(self._releasing)
