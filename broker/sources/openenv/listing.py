"""How a server's tools are listed. An environment may count its steps, so `tools/list` is asked wherever it will do.

It does not show a tool that belongs to one mode, or one that the environment's `step` adds. Only a step lists those,
for OpenEnv's own clients too. The two ways are compared once, in a session that no model plays.
"""

from broker.episodes import Tool
from broker.sources.openenv.connection import INVALID, OpenEnvConnection, ServerError
from broker.sources.openenv.observation import Observation


class Listing:
    """One for each server."""

    def __init__(self) -> None:
        self.has_a_step = False
        """Whether a step can list the tools."""
        self._needs_the_step: bool | None = None

    async def tools(self, connection: OpenEnvConnection) -> tuple[list[Tool], Observation]:
        """The observation says why there are none. Until some have been found, this spends a step."""
        if self._needs_the_step is None:
            return await self._compare(connection)
        return await (connection.list_tools_by_step() if self._needs_the_step else connection.list_tools_by_rpc())

    async def _compare(self, connection: OpenEnvConnection) -> tuple[list[Tool], Observation]:
        by_rpc, answer = await connection.list_tools_by_rpc()
        try:
            by_step, answer = await connection.list_tools_by_step()
        except ServerError as error:
            if not (by_rpc or error.code == INVALID):
                raise
            by_step = []
        if by_step or by_rpc:
            self.has_a_step = bool(by_step)
            self._needs_the_step = self.has_a_step and _names(by_step) != _names(by_rpc)
        return by_step or by_rpc, answer


def _names(tools: list[Tool]) -> set[str]:
    return {tool.name for tool in tools}
