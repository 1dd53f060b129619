"""The far half of (c): the tally on OpenEnv's own server, in its cheapest form, async and without FastMCP."""

import sys

import uvicorn
from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Observation, State

from bench.servers.tally import TOOL, Tally


class TallyEnvironment(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()
    _tally = None

    async def reset_async(self, split, index):
        self._tally = Tally(split, index)
        await self._tally.deploy()
        return Observation()

    async def step_async(self, action):
        if action.tool_name == TOOL:
            return CallToolObservation(tool_name=TOOL, result={"data": await self._tally.add(**action.arguments)})
        return CallToolObservation(tool_name=action.tool_name, done=True, reward=self._tally.reward)

    def reset(self, **_):
        raise NotImplementedError("the server calls reset_async")

    def step(self, action, **_):
        raise NotImplementedError("the server calls step_async")

    def close(self):
        if self._tally:
            self._tally.close()


if __name__ == "__main__":
    port, capacity = map(int, sys.argv[1:])
    app = create_app(TallyEnvironment, CallToolAction, CallToolObservation, max_concurrent_envs=capacity)
    uvicorn.run(app, port=port, log_level="warning", backlog=65535, ws_ping_interval=None)
