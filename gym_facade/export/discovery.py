"""Learns a bundle's tasks and tools from a broker: a shared one, or one that is started for the purpose."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from broker.client import BrokerAbsent, Client, private_broker
from broker.console.text import printable
from broker.episodes import BrokerError, Catalog
from broker.first_observation import lists_tasks_without_prompts
from broker.sources.spec import SourceSpec
from gym_facade.export import source
from gym_facade.export.options import ExportOptions
from gym_facade.export.seeds import seed_tasks
from gym_facade.export.toolsets import Toolsets, learn_toolsets
from gym_facade.own_broker import serve_arguments
from gym_facade.readiness import bundles_in, why_unplayable

_JOB = "export"
_OUTAGE_TIMEOUT = 2
"""Short, since a person waits to hear of a broken source."""
_POLL_INTERVAL = 1.0


@dataclass(frozen=True)
class Discovered:
    bundle: str
    catalog: Catalog
    """Without the tasks that could not be played."""
    toolsets: Toolsets
    notes: Sequence[str] = ()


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
    settings = options.for_own_broker() | {"log_level": "warning", "journal": False, "outage_timeout": _OUTAGE_TIMEOUT}
    with private_broker(*serve_arguments(source.in_full(spec), settings)) as address:
        return asyncio.run(_ask(Client(address, job=_JOB, probe=True), "", options))


async def _from_shared_broker(spec: SourceSpec, options: ExportOptions) -> Discovered:
    credentials = options.credentials()
    client = Client(options.broker, job=_JOB, credentials=credentials, timeout=options.broker_timeout, probe=True)
    status = await client.status()
    bundle = source.served_as(spec, list(bundles_in(status)))
    await _until_tasks_are_known(client, bundle)
    return await _ask(client, bundle, options)


async def _until_tasks_are_known(client: Client, bundle: str) -> None:
    """Once they are, the plays wait in the broker's queue, which is what makes it launch a worker on Ray."""
    told = ""
    while obstacle := why_unplayable(await client.status(), bundle):
        if obstacle != told:
            print(printable(f"Waiting, since {obstacle.rstrip('.')}."), flush=True)
            told = obstacle
        with contextlib.suppress(BrokerError):
            await client.describe(bundle)
            return
        await asyncio.sleep(_POLL_INTERVAL)


async def _ask(client: Client, bundle: str, options: ExportOptions) -> Discovered:
    bundle, catalog = await client.describe(bundle)
    if options.tasks:
        async with client:
            seeded = await seed_tasks(client, bundle, catalog, options)
        return Discovered(bundle, replace(catalog, tasks=seeded.tasks), seeded.toolsets, seeded.notes)
    if lists_tasks_without_prompts(catalog):
        return Discovered(bundle, replace(catalog, tasks=()), Toolsets())
    async with client:
        toolsets = await learn_toolsets(client, bundle, catalog.tasks, play_all=options.play_all)
    playable = [task for task in catalog.tasks if task in toolsets]
    return Discovered(bundle, replace(catalog, tasks=playable), toolsets)
