"""`--sandbox fork` for AgentEnv: each MCP server of an unchanged bundle is built with uv, and deployed as a fork.

Call `take_over` before the bundle is prepared, and play its tasks inside `serving`.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from agent_env.task import Task as AgentEnvTask

from broker.sources.agentenv.forked.needs import envs_of
from broker.sources.agentenv.forked.providers import SERVICES, take_over
from broker.sources.agentenv.forked.service import open_service

__all__ = ["serving", "take_over"]


@asynccontextmanager
async def serving(tasks: Mapping[str, AgentEnvTask], scratch: Path) -> AsyncIterator[None]:
    """Raises `BrokerError` if one of the tasks, given by name, needs what only Docker gives. Leaving ends all forks."""
    envs = await asyncio.to_thread(envs_of, tasks)
    async with AsyncExitStack() as cleanup:
        cleanup.callback(SERVICES.clear)
        for number, env in enumerate(envs):
            SERVICES[env.id, env.version] = await cleanup.enter_async_context(open_service(env, scratch / str(number)))
        yield
