"""Ends the local sandboxes that AgentEnv loses track of.

A run records a sandbox only once its deploy has returned, so a deploy that fails or is cancelled can leave one running.
Nothing says whose it was. But a sandbox that is older than every open episode belongs to none of them.
"""

import asyncio
import logging
import os
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from agent_env.providers.sandbox_providers.local_sandbox import LocalSandboxProvider, remove_local_work_dir

log = logging.getLogger(__name__)

_FOLDER = re.compile(r"agent-env-(local-[0-9a-f]+)-")


class Sandboxes:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._older_than: dict[object, set[str]] = {}
        """For each open episode, the sandboxes that were there before it."""
        self._ending: set[str] = set()

    @asynccontextmanager
    async def swept(self) -> AsyncIterator[None]:
        """Spans an episode, from before its deploy to after its teardown."""
        episode = object()
        self._older_than[episode] = self.listed()
        try:
            yield
        finally:
            del self._older_than[episode]
            lost = self.listed().intersection(*self._older_than.values()) - self._ending
            self._ending |= lost
            await asyncio.gather(*map(self._end, lost))

    def listed(self) -> set[str]:
        return {found[1] for folder in self.root.glob("*") if (found := _FOLDER.match(folder.name))}

    async def _end(self, sandbox_id: str) -> None:
        try:
            await LocalSandboxProvider().terminate_sandbox(sandbox_id)
            await asyncio.to_thread(remove_local_work_dir, sandbox_id)
        except (RuntimeError, OSError) as error:
            log.warning("sandbox %s could not be removed, and will be tried again: %s", sandbox_id, error)
        finally:
            self._ending.discard(sandbox_id)


async def _end_all(root: str) -> None:
    """As a program, for a dead worker's folder. It fails if one stays."""
    os.environ["AGENT_ENV_LOCAL_SANDBOX_DIR"] = root
    sandboxes = Sandboxes(Path(root)).listed()
    outcomes = await asyncio.gather(*map(LocalSandboxProvider().terminate_sandbox, sandboxes), return_exceptions=True)
    for error in filter(None, outcomes):
        sys.exit(" ".join(str(error).split()))


if __name__ == "__main__":
    asyncio.run(_end_all(sys.argv[1]))
