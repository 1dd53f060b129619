"""One bundle of an export, with its tasks and what the user is told of them."""

from collections.abc import Iterator

from broker.episodes import DEFAULT_MAX_STEPS, BrokerError
from broker.sources.spec import SourceKind
from gym_facade.export import source
from gym_facade.export.discovery import Discovered
from gym_facade.export.names import BROKER_REQUIREMENTS, Names
from gym_facade.export.options import ExportOptions, server_name
from gym_facade.export.request import Config, Wanted
from gym_facade.export.splits import TRAIN, VALIDATION, Splits


class Part:
    def __init__(self, wanted: Wanted, found: Discovered, config: Config | None, options: ExportOptions) -> None:
        self.wanted = wanted
        self._options = options
        self.found = found
        self.bundle = wanted.name or self.found.bundle
        self.splits = Splits(self.found.catalog)
        if config and not self.splits.tasks:
            raise BrokerError(
                f'bundle "{self.bundle}" lists no tasks, so it has no rows to mix. '
                "For an OpenEnv server pass --tasks N, and export any other by itself."
            )
        server = options.name or server_name(config.name if config else self.bundle)
        self.names = Names(server, part=server_name(self.bundle) if config else "")
        self.known_as = (self.bundle, self.names.bundle)
        """In old rollouts."""
        self.max_steps, origin = self._choose_max_steps()
        self.notes = [*self._notes(), f"A rollout calls the model at most {self.max_steps} times ({origin})."]

    def counts(self) -> str:
        return ", ".join(f"{len(tasks)} in {split}" for split, tasks in self.splits.tasks.items())

    def leaks(self) -> Iterator[str]:
        if self.splits.leaked:
            roles = self.splits.roles
            yield f"{self.splits.leaked} tasks of {roles[TRAIN]} are in {roles[VALIDATION]} too, which flatters it."

    def _notes(self) -> Iterator[str]:
        spec = self.wanted.spec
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
        if self.found.catalog.whole_rows and not self.wanted.is_seeded:
            agent = self.names.agent
            yield f"The source lists no tasks, so there are no rows. Use its own, with agent_ref.name set to {agent}."
            if spec.kind is not SourceKind.PYTHON and not self.found.catalog.any_tool:
                yield "For an OpenEnv server, --tasks N writes rows for N seeds."
        if source.is_installed(spec) and not self._options.broker:
            yield f"Add the package that holds {spec.source} to {BROKER_REQUIREMENTS}."

    def _choose_max_steps(self) -> tuple[int, str]:
        """The number, and where it came from."""
        spec = self.wanted.spec
        if self._options.max_steps:
            return self._options.max_steps, "--max-steps"
        if spec.kind is SourceKind.AGENTENV:
            folder = spec.folder if self._options.broker else spec.bundle_folder()
            if not folder:
                return DEFAULT_MAX_STEPS, "the default: pass --max-steps, or give the bundle's folder for its max_turns"
            if limit := spec.at(folder).max_steps({task.task_id for task in self.found.catalog.tasks}):
                return limit, "from the tasks' max_turns; --max-steps changes it"
        return DEFAULT_MAX_STEPS, "the default; --max-steps changes it"
