"""Environments built with OpenEnv's own `create_app`, served by one process under a path each."""

import sys
import time

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from openenv.core.env_server.http_server import create_app, create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation, ListToolsObservation, Tool
from openenv.core.env_server.types import ConcurrencyConfig, Observation, State

from tests.sources import action_environments as quizzes

open_sessions = set()
additions = []


class Counter(MCPEnvironment):
    """Count up to a target. Each `add` earns a quarter, and reaching the target earns 1 and ends the episode."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("counter")

        @tools.tool
        def add(amount: int) -> str:
            """Adds to the count."""
            if amount < 0:
                raise ValueError("the count only goes up")
            self.count += amount
            return f"count is {self.count}"

        super().__init__(tools)

    def reset(self, target=10, broken=False, **_):
        if broken:
            raise RuntimeError("the counter is jammed")
        open_sessions.add(id(self))
        self.count, self.target = 0, target
        return Observation(reward=0)

    async def step_async(self, action, timeout_s=None):
        if not isinstance(action, CallToolAction):
            return await super().step_async(action)
        if action.arguments.get("amount") == 666:
            raise RuntimeError("the counter caught fire")
        seen = await super().step_async(action, timeout_s=0 if action.arguments.get("amount") == 999 else None)
        if seen.error is None:
            seen.done = self.count == self.target
            seen.reward = 1 if seen.done else 0.25
        return seen

    def _step_impl(self, action, **_):
        raise NotImplementedError

    def close(self):
        if id(self) in open_sessions:
            time.sleep(0.05)  # a teardown slow enough that a client which does not wait for it is caught
            open_sessions.discard(id(self))


class ListedCounter(Counter):
    def list_splits(self):
        return ["train"]

    def list_tasks(self, split):
        return [{"id": f"to-{target}", "prompt": f"Count to {target}."} for target in (3, 4)]

    def reset(self, split, index):
        return super().reset(target=3 + index)


class Unrewarded(Counter):
    def reset(self, **_):
        super().reset()
        return Observation()

    async def step_async(self, action, timeout_s=None):
        return await MCPEnvironment.step_async(self, action)


class Judged(Counter):
    """The row chooses the reward of the last step, or an error for the reset's observation."""

    def reset(self, last_reward="1", error=None, done=False):
        super().reset(target=2)
        self.last_reward = float(last_reward)
        return Observation(reward=0, done=done, metadata={"error": error})

    async def step_async(self, action, timeout_s=None):
        seen = await super().step_async(action)
        if seen.done:
            seen.reward = self.last_reward
        return seen


class Echoing(MCPEnvironment):
    """Its tool fails with whatever it is told. Closing it closes its tools, as OpenEnv's own `close` does."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("echoing")

        @tools.tool
        def refuse(text: str) -> str:
            raise ToolError(text)

        super().__init__(tools)

    def reset(self, **_):
        open_sessions.add(id(self))
        return Observation(reward=0)

    def _step_impl(self, action, **_):
        raise NotImplementedError

    def close(self):
        super().close()
        open_sessions.discard(id(self))


class Budgeted(MCPEnvironment):
    """Its third step of any kind ends it, and earns 1 if all three were calls. It needs a `name` to be reset."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        super().__init__(FastMCP("budgeted"))
        self.actions = []

        @self.mcp_server.tool
        def overdue() -> list[str]:
            """Lists what is overdue."""
            return []

    def reset(self, name):
        self.mcp_server.tool(lambda: "hello", name=name, description="Greets.")
        return Observation(reward=0)

    async def step_async(self, action, timeout_s=None):
        self.actions.append(action)
        seen = await super().step_async(action)
        if len(self.actions) >= 3:
            seen.done = True
            seen.reward = float(all(isinstance(each, CallToolAction) for each in self.actions))
        return seen

    def _step_impl(self, action, **_):
        raise NotImplementedError


class Modal(Counter):
    """`tools/list` does not show its second tool."""

    _mode = "simulation"

    def __init__(self):
        super().__init__()

        @self.tool(mode="simulation")
        def peek() -> int:
            return self.count


class LightCounter(Environment):
    """`Counter` without an MCP server for each session, for tests that open hundreds."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, target=10, **_):
        self.count, self.target = 0, target
        return Observation(reward=0)

    def step(self, action, **_):
        if not isinstance(action, CallToolAction):
            return ListToolsObservation(tools=[Tool(name="add", description="Adds.", input_schema={"type": "object"})])
        additions.append(action.arguments["amount"])
        self.count += action.arguments["amount"]
        done, text = self.count == self.target, f"count is {self.count}"
        return CallToolObservation(tool_name="add", result=text, done=done, reward=1 if done else 0.25)


class Paged(LightCounter):
    def step(self, action, **_):
        if not isinstance(action, CallToolAction):
            return super().step(action)
        return CallToolObservation(tool_name="add", result={"content": [], "page": 4}, reward=0)


class Forgetful(LightCounter):
    """Once it is closed, it goes on counting from 0."""

    def reset(self, **options):
        open_sessions.add(id(self))
        return super().reset(**options)

    def close(self):
        self.count = 0
        open_sessions.discard(id(self))


class Toolless(LightCounter):
    def step(self, action, **_):
        return ListToolsObservation(tools=[])


if __name__ == "__main__":
    app = FastAPI()
    app.get("/open_sessions")(lambda: len(open_sessions))
    app.get("/additions")(lambda: len(additions))
    app.get("/open_quizzes")(lambda: len(quizzes.open_sessions))
    app.get("/steps")(lambda: len(quizzes.steps))
    for path, environment, capacity in [
        ("/counter", Counter, 64),
        ("/single", Counter, 1),
        ("/light", LightCounter, 256),
        ("/listed", ListedCounter, 8),
        ("/unrewarded", Unrewarded, 8),
        ("/judged", Judged, 8),
        ("/echoing", Echoing, 8),
        ("/budgeted", Budgeted, 64),
        ("/modal", Modal, 8),
        ("/paged", Paged, 8),
        ("/toolless", Toolless, 8),
    ]:
        app.mount(path, create_app(environment, CallToolAction, CallToolObservation, max_concurrent_envs=capacity))
    for path, *classes in quizzes.SERVED:
        app.mount(path, create_fastapi_app(*classes, max_concurrent_envs=64))
    limits = ConcurrencyConfig(max_concurrent_envs=8, session_timeout=2)
    with_tools = [("/expiring", Echoing), ("/forgetful", Forgetful)]
    for path, *classes in [*((*each, CallToolAction, CallToolObservation) for each in with_tools), *quizzes.EXPIRING]:
        expiring = create_fastapi_app(*classes, concurrency_config=limits)
        app.router.on_startup += expiring.router.on_startup  # it starts the reaper, and a mounted app has no start-up
        app.mount(path, expiring)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
