"""Learns a bundle's tasks and tools from a broker. Tools are known only to an episode, so some are played, unscored."""

import asyncio
from dataclasses import dataclass

from broker.client import BrokerAbsent, Client, private_broker
from broker.console.text import printable
from broker.episodes import END_TURN, GYM_ROUTES, TOOL_NAME, BrokerError, Catalog, EpisodeFailed, Task, Tool
from broker.sources.spec import SourceSpec
from gym_facade.export import source
from gym_facade.export.options import ExportOptions
from gym_facade.own_broker import serve_arguments

MAX_TURNS = 32
"""How far an episode is followed when its source cannot say how many turns it has."""

_JOB = "export"


@dataclass(frozen=True)
class Discovered:
    bundle: str
    catalog: Catalog
    toolsets: dict[str, list[Tool]]
    """Every tool of every turn."""


def discover(spec: SourceSpec, options: ExportOptions) -> Discovered:
    if not options.broker:
        return _from_private_broker(spec, options)
    try:
        found = asyncio.run(_from_shared_broker(spec, options))
    except BrokerAbsent:
        if source.is_bare_name(spec):
            raise
        # A cluster's broker often starts with the job, long after the export.
        print(printable(f"No broker answers at {options.broker} yet, so the source is read here."), flush=True)
        return _from_private_broker(spec, options)
    unused = options.for_own_broker()
    if unused:
        print(f"The broker's own settings hold, so this had no effect: --{', --'.join(unused)}.")
    return found


def _from_private_broker(spec: SourceSpec, options: ExportOptions) -> Discovered:
    settings = options.for_own_broker() | {"log_level": "warning", "journal": False}
    with private_broker(*serve_arguments(source.in_full(spec), settings)) as address:
        return asyncio.run(_ask(Client(address, job=_JOB), ""))


async def _from_shared_broker(spec: SourceSpec, options: ExportOptions) -> Discovered:
    client = Client(options.broker, job=_JOB, credentials=options.credentials(), timeout=options.broker_timeout)
    status = await client.status()
    return await _ask(client, source.served_as(spec, [bundle["name"] for bundle in status["bundles"]]))


async def _ask(client: Client, bundle: str) -> Discovered:
    bundle, catalog = await client.describe(bundle)
    longest: dict[str, Task] = {}
    for task in sorted(catalog.tasks, key=lambda task: -(task.turns or MAX_TURNS)):
        longest.setdefault(task.toolset, task)
    try:
        async with client, asyncio.TaskGroup() as group:
            plays = {toolset: group.create_task(_tools_of(client, bundle, task)) for toolset, task in longest.items()}
    except* BrokerError as errors:
        raise errors.exceptions[0] from None
    return Discovered(bundle, catalog, {toolset: play.result() for toolset, play in plays.items()})


async def _tools_of(client: Client, bundle: str, task: Task) -> list[Tool]:
    found: dict[str, Tool] = {}
    try:
        async with client.play(bundle, task.split, task.index, task_id=task.task_id) as episode:
            for turns_left in reversed(range(task.turns or MAX_TURNS)):
                offered = {tool.name: tool for tool in await episode.tools()}
                found |= {name: _usable(tool) for name, tool in offered.items() if name not in found}
                if not turns_left or END_TURN not in offered:
                    break
                output = await episode.call(END_TURN, {"response": ""})
                if output.done:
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
