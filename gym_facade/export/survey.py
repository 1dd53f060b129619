"""Finds a bundle's tasks and tools by asking a broker. Tools are known only to an episode, so some are played."""

import asyncio
from dataclasses import dataclass

from broker.client import Client
from broker.episodes import END_TURN, GYM_ROUTES, TOOL_NAME, BrokerError, Catalog, EpisodeFailed, Task, Tool

MAX_TURNS = 32
"""How far an episode is followed when its source cannot say how many turns it has."""


@dataclass(frozen=True)
class Survey:
    bundle: str
    catalog: Catalog
    tools: dict[str, list[Tool]]
    """Every tool of every turn, by toolset."""


async def survey(client: Client, bundle: str) -> Survey:
    bundle, catalog = await client.describe(bundle)
    longest: dict[str, Task] = {}
    for task in sorted(catalog.tasks, key=lambda task: -(task.turns or MAX_TURNS)):
        longest.setdefault(task.toolset, task)
    try:
        async with client, asyncio.TaskGroup() as group:
            plays = {toolset: group.create_task(_tools_of(client, bundle, task)) for toolset, task in longest.items()}
    except* BrokerError as errors:
        raise errors.exceptions[0] from None
    return Survey(bundle, catalog, {toolset: play.result() for toolset, play in plays.items()})


async def _tools_of(client: Client, bundle: str, task: Task) -> list[Tool]:
    found: dict[str, Tool] = {}
    try:
        async with client.play(bundle, task.split, task.index, task_id=task.task_id) as episode:
            for turns_left in reversed(range(task.turns or MAX_TURNS)):
                offered = {tool.name: tool for tool in await episode.tools()}
                found |= {name: _usable(tool) for name, tool in offered.items() if name not in found}
                if not turns_left or END_TURN not in offered or (await episode.call(END_TURN, {"response": ""})).done:
                    break
            await episode.close()
    except EpisodeFailed as failed:
        raise BrokerError(
            f'cannot find the tools of task "{task.task_id}": {failed.failure.reason.rstrip(".")}. '
            "Try the source with `episode-broker check`."
        ) from None
    return list(found.values())


def _usable(tool: Tool) -> Tool:
    if tool.name in GYM_ROUTES:
        raise BrokerError(f'the tool "{tool.name}" has the name of one of Gym\'s routes. Rename it.')
    if not TOOL_NAME.fullmatch(tool.name):
        raise BrokerError(f'Gym cannot call the tool "{tool.name}". Rename it with only letters, digits, _ and -.')
    return tool
