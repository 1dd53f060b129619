"""The export from start to end. The same arguments give the same bytes, and a refusal writes nothing."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from broker.console.options import is_loopback, split_address
from broker.console.text import printable
from broker.episodes import BrokerError
from broker.sources.spec import SourceKind, SourceSpec
from gym_facade.export import source
from gym_facade.export.discovery import discover
from gym_facade.export.folder import Content, write_folder
from gym_facade.export.gym_config import flows, gym_config
from gym_facade.export.gym_version import IN_NEMO_RL, choose_gym
from gym_facade.export.max_steps import DEFAULT_MAX_STEPS, bundles_max_steps
from gym_facade.export.names import BROKER_REQUIREMENTS, NEMO_RL_CONFIG, Names
from gym_facade.export.nemo_rl_config import nemo_rl_config
from gym_facade.export.next_steps import next_steps
from gym_facade.export.options import ExportOptions, server_name
from gym_facade.export.package_url import package_url
from gym_facade.export.project import broker_requirements, project_files
from gym_facade.export.rows import row_files
from gym_facade.export.seeds import NOT_SEEDED
from gym_facade.export.splits import TRAIN, VALIDATION, Splits


def export(spec: SourceSpec, root: Path, options: ExportOptions) -> None:
    planned = _Export(spec, root.expanduser().resolve(), options)
    write_folder(planned.folder, planned.files(), force=options.force)
    for note in planned.notes():
        print(printable(note))
    print(f"\n{next_steps(planned.flows, planned.gym, planned.splits)}")


def _check_seed_options(spec: SourceSpec, options: ExportOptions) -> None:
    given = options.for_seeds()
    if given and not options.tasks:
        raise BrokerError(f"--{next(iter(given))} is for the rows that --tasks writes. Pass --tasks N too.")
    may_be_openenv = spec.kind is SourceKind.OPENENV or (options.broker and source.is_bare_name(spec))
    if options.tasks and not may_be_openenv:
        raise BrokerError(f"{NOT_SEEDED}, and the source is no http:// address. Leave --tasks out.")


class _Export:
    def __init__(self, spec: SourceSpec, root: Path, options: ExportOptions) -> None:
        if options.replicas and not options.broker:
            raise BrokerError("each replica would run a pool of its own. Start one broker, and pass --broker too.")
        _check_seed_options(spec, options)
        self.spec = spec
        self.options = options
        self.gym = choose_gym(options.gym, root)
        self.package_url = package_url(options.package)

        self.found = discover(spec, options)
        self.names = Names(options.name or server_name(self.found.bundle))
        self.flows = flows(self.names.server, self.gym)
        self.folder = root / self.names.folder
        self.splits = Splits(self.found.catalog)
        self.max_steps, self.max_steps_origin = self._choose_max_steps()

    def files(self) -> dict[str, Content]:
        files: dict[str, Content] = {**project_files(self.names.server, self.gym, self.package_url)}
        if not self.options.broker:
            files[BROKER_REQUIREMENTS] = broker_requirements(self.spec.kind, self.package_url)
        for names in self.flows:
            files[names.config] = gym_config(names, self.gym, self._block(), self.splits.roles, self.max_steps)
            files |= row_files(names, self.splits, self.found.toolsets, seeded=bool(self.options.tasks))
        if self.gym.is_within_reach_of_nemo_rl:
            files[NEMO_RL_CONFIG] = nemo_rl_config(self.names, self.folder, self.splits, self.options.replicas)
        return files

    def notes(self) -> Iterator[str]:
        options = self.options
        counts = ", ".join(f"{len(tasks)} in {split}" for split, tasks in self.splits.tasks.items())
        rows = f", with rows: {counts}" if counts else ""
        yield f"Wrote {self.folder} for Gym {self.gym.series}{rows}."
        yield from self.found.notes
        toolsets = self.found.toolsets
        if toolsets.failures:
            count = len(toolsets.failures)
            yield f"Left out {count} task(s) whose rows would be masked. The first is {toolsets.first_failure()}"
        if toolsets.assumed:
            yield (
                f"{toolsets.assumed} tasks were not played, and have the tools on which their split's sample agreed. "
                "If a few may have others, pass --play-all."
            )
        if not (options.gym or self.gym.in_checkout):
            yield "An older Gym cannot start it. `gym --version` tells yours, for --gym."
            yield f"NeMo RL has its own Gym: give its {IN_NEMO_RL} as ROOT, and the version is found."
        if self.gym.is_from_before_masks:
            yield "The NeMo RL that ships this Gym ignores masks, so a failed episode trains as a 0. Prefer its main."
        yield f"A rollout calls the model at most {self.max_steps} times ({self.max_steps_origin})."
        if self.found.catalog.whole_rows and not options.tasks:
            agent = self.names.agent
            yield f"The source lists no tasks, so there are no rows. Use its own, with agent_ref.name set to {agent}."
            if self.spec.kind is not SourceKind.PYTHON and not self.found.catalog.any_tool:
                yield "For an OpenEnv server, --tasks N writes rows for N seeds."
        if self.splits.leaked:
            roles = self.splits.roles
            yield f"{self.splits.leaked} tasks of {roles[TRAIN]} are in {roles[VALIDATION]} too, which flatters it."
        if source.is_installed(self.spec) and not options.broker:
            yield f"Add the package that holds {self.spec.source} to {BROKER_REQUIREMENTS}."
        if options.replicas and is_loopback(split_address(options.broker)[0]):
            yield f"Replicas on other nodes cannot reach {options.broker}. Give --broker an address that they can."

    def _block(self) -> dict[str, Any]:
        block = self.options.for_facade()
        if self.options.broker:
            return block | {"bundle": self.found.bundle}
        block |= source.block_keys(self.spec, self.gym.root, self.folder)
        return block | {"broker_requirements": BROKER_REQUIREMENTS, "serve": self.options.for_own_broker()}

    def _choose_max_steps(self) -> tuple[int, str]:
        """The number, and where it came from."""
        if self.options.max_steps:
            return self.options.max_steps, "--max-steps"
        folder = self.spec.folder if self.options.broker else self.spec.bundle_folder()
        if folder:
            limit = bundles_max_steps(folder, {task.task_id for task in self.found.catalog.tasks})
            if limit:
                return limit, "from the tasks' max_turns; --max-steps changes it"
        elif self.spec.kind is SourceKind.AGENTENV:
            return DEFAULT_MAX_STEPS, "the default: pass --max-steps, or give the bundle's folder for its max_turns"
        return DEFAULT_MAX_STEPS, "the default; --max-steps changes it"
