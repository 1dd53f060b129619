"""The export from start to end. The same arguments give the same bytes, and a refusal writes nothing."""

import asyncio
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from broker.console.options import is_loopback, split_address
from broker.console.text import printable
from broker.curation.evidence import read_evidence
from gym_facade.export.discovery import discover
from gym_facade.export.folder import Content, write_folders
from gym_facade.export.gym_config import Server, flows, gym_config
from gym_facade.export.gym_version import IN_NEMO_RL, choose_gym
from gym_facade.export.learnable import keep_learnable
from gym_facade.export.mix import rows_for_each
from gym_facade.export.names import BROKER_CONFIG, NEMO_RL_CONFIG, Names
from gym_facade.export.nemo_rl_config import nemo_rl_config
from gym_facade.export.next_steps import next_steps
from gym_facade.export.options import ExportOptions
from gym_facade.export.part import Part
from gym_facade.export.pool import Pool
from gym_facade.export.project import package_url, project_files
from gym_facade.export.request import Request, read_request
from gym_facade.export.rows import Rows, mixed_lines
from gym_facade.export.splits import TRAIN, VALIDATION, Data


def export(given: str, root: Path, options: ExportOptions) -> None:
    planned = _Export(read_request(given, options), root.expanduser().resolve(), options)
    write_folders(planned.folders(), force=options.force)
    for note in planned.notes():
        print(printable(note))
    print(f"\n{next_steps(planned.flows, [part.names for part in planned.parts], planned.gym, planned.data)}")


class _Export:
    def __init__(self, request: Request, root: Path, options: ExportOptions) -> None:
        self.options = options
        self.config = request.config
        self.gym = choose_gym(options.gym, root)
        self.package_url = package_url(options.package)
        with asyncio.Runner() as runner:
            evidence = read_evidence(options.learnable, options, runner) if options.learnable else {}
            self.parts = [Part(each, discover(each, options, runner), self.config, options) for each in request.wanted]
        if options.learnable:
            keep_learnable(self.parts, evidence, options)
        self.names = Names(self.parts[0].names.server)
        self.flows = flows(self.names.server, self.gym)
        self.folder = root / self.names.folder
        tasks = {role: [part.splits.count(role) for part in self.parts] for role in (TRAIN, VALIDATION)}
        self.counts = tasks | {TRAIN: rows_for_each(tasks[TRAIN], [part.wanted.weight for part in self.parts])}
        """For each role, each part's rows."""
        splits = {role: role for role in tasks} if self.config else self.parts[0].splits.roles
        self.data = {role: Data(splits[role], sum(rows)) for role, rows in self.counts.items() if any(rows)}

    def folders(self) -> dict[Path, dict[str, Content]]:
        """Gym looks for each kind of server in a place of its own."""
        root = self.gym.root
        folders = {self.folder: self._servers_files()}
        folders[root / self.names.agent_folder] = self._project("agent", "gym_facade.retry.agent")
        if any(names.typed for names in self.flows):
            typed = self._project("environment", "gym_facade.retry.environment_server")
            folders[root / self.names.environment_folder] = typed
        return folders

    def _project(self, role: str, module: str) -> dict[str, Content]:
        return {**project_files(f"{self.names.server}-{role}", module, self.gym, self.package_url)}

    def _servers_files(self) -> dict[str, Content]:
        pool = Pool(self.parts, self.config, self.options, self.gym.root, self.folder)
        files = self._project("server", "gym_facade.launched")
        files.update(pool.files(self.package_url))
        for flow in self.flows:
            servers = [
                Server(part.names.in_flow(flow), pool.block_of(part), part.splits.roles, part.max_steps)
                for part in self.parts
            ]
            files[flow.config] = gym_config(servers, self.gym, self.options.max_tries)
            files |= self._row_files(flow)
        if self.gym.is_within_reach_of_nemo_rl:
            files[NEMO_RL_CONFIG] = nemo_rl_config(self.names, self.folder, self.data, self.options.replicas)
        return files

    def _row_files(self, flow: Names) -> dict[str, Content]:
        bundles = [
            Rows(part.names.in_flow(flow), part.splits, part.found.toolsets, seeded=part.wanted.is_seeded)
            for part in self.parts
        ]
        files = {name: content for rows in bundles for name, content in rows.files().items()}
        if self.config:
            files |= {flow.rows(role): partial(mixed_lines, bundles, role, self.counts[role]) for role in self.data}
        return files

    def notes(self) -> Iterator[str]:
        options = self.options
        yield from self._of_mix() if self.config else self._of_one(self.parts[0])
        if not (options.gym or self.gym.in_checkout):
            yield "An older Gym cannot start it. `gym --version` tells yours, for --gym."
            yield f"NeMo RL has its own Gym: give its {IN_NEMO_RL} as ROOT, and the version is found."
        agent_folder = self.gym.root / self.names.agent_folder
        yield f"Its agent is in {agent_folder}. A masked rollout gets {options.max_tries} tries in all (--max-tries)."
        if self.config and self.config.left_out and not options.broker:
            keys = ", ".join(self.config.left_out).replace("_", "-")
            yield f"It runs a private broker by {BROKER_CONFIG}, without {keys}. To use a shared one, pass --broker."
        if options.replicas and is_loopback(split_address(options.broker)[0]):
            yield f"Replicas on other nodes cannot reach {options.broker}. Give --broker an address that they can."

    def _of_one(self, part: Part) -> Iterator[str]:
        rows = f", with rows: {part.counts()}" if part.splits.tasks else ""
        yield f"Wrote {self.folder} for Gym {self.gym.series}{rows}."
        yield from (*part.notes, *part.leaks())

    def _of_mix(self) -> Iterator[str]:
        counts = ", ".join(f"{data.rows} in {role}" for role, data in self.data.items())
        yield f"Wrote {self.folder} for Gym {self.gym.series}, with rows: {counts}."
        for part, rows in zip(self.parts, self.counts[TRAIN], strict=True):
            share = f"{rows} of the training rows ({rows / self.data[TRAIN].rows:.0%})" if rows else "no training rows"
            yield f"{part.bundle} has {share}, and its agent is {part.names.agent}. Its tasks: {part.counts()}."
            yield from (f"  {note}" for note in (*part.notes, *part.leaks()))
