"""The export from start to end. The same arguments give the same bytes, and a refusal writes nothing."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

from broker.client import BrokerAbsent, Client, private_broker
from broker.console.text import printable
from broker.episodes import TaskIndex
from gym_facade.export.advice import next_steps
from gym_facade.export.data import data_files, split_roles
from gym_facade.export.folder import write_folder
from gym_facade.export.options import ExportOptions, server_name
from gym_facade.export.origin import package_url
from gym_facade.export.server import Names, config, project_files
from gym_facade.export.source import Given
from gym_facade.export.survey import Survey, survey
from gym_facade.launched import serve_arguments

_JOB = "export"


def export(source: str, root: Path, options: ExportOptions) -> None:
    given, root, url = Given.read(source), root.expanduser().resolve(), package_url(options.package)
    found = _survey_shared(given, options) if options.broker else _survey_own(given, options)
    names = Names(options.name or server_name(found.bundle))
    folder, settings = root / names.folder, options.for_facade()
    if options.broker:
        settings["bundle"] = found.bundle
    else:
        settings |= given.settings(root, folder) | {"serve": options.for_own_broker()}

    tasks = TaskIndex(found.catalog)
    roles = split_roles(list(tasks.splits))
    files = project_files(names.name, root, url, "" if options.broker else given.extra)
    files |= {flow.config: config(flow, settings, roles) for flow in (names, Names(names.name, typed=True))}
    files |= data_files(found, names.agent, names.name)
    write_folder(folder, files, force=options.force)

    counts = ", ".join(f"{len(rows)} in {split}" for split, rows in tasks.splits.items())
    print(printable(f"Wrote {folder}" + (f", with rows: {counts}." if counts else ".")))
    for note in _notes(given, options, names, tasks, roles):
        print(printable(note))
    print(f"\n{next_steps(names.name, root, roles)}")


def _survey_own(given: Given, options: ExportOptions) -> Survey:
    settings = options.for_own_broker() | {"log_level": "warning", "journal": False}
    with private_broker(*serve_arguments(given.in_full, settings)) as address:
        return asyncio.run(survey(Client(address, job=_JOB), ""))


def _survey_shared(given: Given, options: ExportOptions) -> Survey:
    async def ask() -> Survey:
        client = Client(options.broker, job=_JOB, credentials=options.credentials(), timeout=options.broker_timeout)
        bundles = [bundle["name"] for bundle in (await client.status())["bundles"]]
        return await survey(client, given.served_as(bundles))

    try:
        found = asyncio.run(ask())
    except BrokerAbsent:
        if given.is_bare_name:
            raise
        # A cluster's broker often starts with the job, long after the export.
        print(printable(f"No broker answers at {options.broker} yet, so the source is read here."), flush=True)
        return _survey_own(given, options)
    if unused := options.for_own_broker():
        print(f"The broker's own settings hold, so this had no effect: --{', --'.join(unused)}.")
    return found


def _notes(
    given: Given, options: ExportOptions, names: Names, tasks: TaskIndex, roles: dict[str, str]
) -> Iterator[str]:
    if tasks.catalog.whole_rows:
        yield f"The source lists no tasks, so there are no rows. Use its own, with agent_ref.name set to {names.agent}."
    if given.needs_package and not options.broker:
        yield f"Add the package that holds {given.text} to the dependencies in the server's pyproject.toml."
    ids = [{task.task_id for task in tasks.split(split)} - {""} for split in roles.values()]
    if len(ids) == 2 and (shared := ids[0] & ids[1]):
        yield f"{len(shared)} tasks of {roles['validation']} are in {roles['train']} too: leave them out of training."
