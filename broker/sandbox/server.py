"""An image's own command as one episode's server, in either sandbox."""

import asyncio
from typing import Protocol

PORT = 18765
"""Where a server is expected to listen, as by AgentEnv."""


class ServerFailed(Exception):
    """A server ended before it listened. The message is one line, with the end of its output."""


class Server(Protocol):
    url: str
    """Leads to its `PORT`."""

    @property
    def ended(self) -> asyncio.Event: ...

    def why_ended(self) -> str:
        """Empty while it runs. Ask before `stop`."""

    async def put(self, folder: str, name: str, content: bytes) -> None:
        """Writes a file of the server's. No link that it has made can lead that to a file of the host's."""

    async def stop(self) -> None:
        """Returns when every process of the episode is gone. If it is cancelled, all is released a moment later."""
