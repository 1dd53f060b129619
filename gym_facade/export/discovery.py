"""Learns a bundle's tasks and tools from a broker: a shared one, or one that is started for the purpose."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from broker.client import BrokerAbsent, Client, private_broker
from broker.console.text import printable
from broker.episodes import BrokerError, Catalog, choose_bundle
from broker.rows.first_observation import lists_tasks_without_prompts
from gym_facade.export import source
from gym_facade.export.options import ExportOptions
from gym_facade.export.own_broker import serve_arguments
from gym_facade.export.request import Wanted
from gym_facade.export.seeds import Seeds
from gym_facade.export.toolsets import Toolsets, learn_toolsets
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


def discover(wanted: Wanted, options: ExportOptions, runner: asyncio.Runner) -> Discovered:
    """All of a process's calls need one runner, since gRPC still tells a loop of things after it has closed."""
    if not options.broker:
        return _from_private_broker(wanted, options, runner)
    try:
        found = runner.run(_from_shared_broker(wanted, options))
    except BrokerAbsent:
        if source.is_bare_name(wanted.spec) and not wanted.name:
            raise
        # A cluster's broker often starts with the job, long after the export.
        print(printable(f"No broker answers at {options.broker} yet, so the source is read here."), flush=True)
        return _from_private_broker(wanted, options, runner)
    if unused := options.for_own_broker():
        print(f"The broker's own settings hold, so this had no effect: --{', --'.join(unused).replace('_', '-')}.")
    return found


def _from_private_broker(wanted: Wanted, options: ExportOptions, runner: asyncio.Runner) -> Discovered:
    settings = wanted.settings | {"log_level": "warning", "journal": False, "outage_timeout": _OUTAGE_TIMEOUT}
    with private_broker(*serve_arguments(source.in_full(wanted.spec), settings)) as address:
        return runner.run(_ask(Client(address, job=_JOB, probe=True), "", wanted, options))


async def _from_shared_broker(wanted: Wanted, options: ExportOptions) -> Discovered:
    credentials = options.credentials()
    client = Client(options.broker, job=_JOB, credentials=credentials, timeout=options.broker_timeout, probe=True)
    served = list(bundles_in(await client.status()))
    bundle = choose_bundle(wanted.name, served) if wanted.name else wanted.spec.served_as(served)
    await _until_tasks_are_known(client, bundle)
    return await _ask(client, bundle, wanted, options)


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


async def _ask(client: Client, bundle: str, wanted: Wanted, options: ExportOptions) -> Discovered:
    bundle, catalog = await client.describe(bundle)
    if wanted.is_seeded:
        seeds = Seeds(client, bundle, catalog, options)
        async with client:
            notes = await seeds.play()
        return Discovered(bundle, replace(catalog, tasks=seeds.tasks), seeds.toolsets, notes)
    if lists_tasks_without_prompts(catalog):
        return Discovered(bundle, replace(catalog, tasks=()), Toolsets())
    async with client:
        toolsets = await learn_toolsets(client, bundle, catalog, play_all=options.play_all)
    playable = [task for task in catalog.tasks if task in toolsets]
    return Discovered(bundle, replace(catalog, tasks=playable), toolsets)
