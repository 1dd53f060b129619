"""Keeps the snapshots, the record and the launchers in step with the core's versions, and tries new versions out.

    copied -> on trial -> current -> finishing its episodes -> dropped -> its launcher has ended

1. A version has its snapshot before it has a worker, and is on record before it takes an episode.
2. A plan's versions become current together, or none does.
3. A dropped version keeps its snapshot, and cannot come back, until its launcher has ended. A worker of its last life
   would otherwise join the next, take episodes, and be killed.
4. The state folder has one writer at a time, so no snapshot is removed as it is taken.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable

from broker.core.core import Core
from broker.core.lifecycle.effects import Copy, Effect, Save, StartLauncher, StopLauncher
from broker.core.lifecycle.plans import Plan, Recorded
from broker.core.workers import BundleWorkers
from broker.episodes import BrokerError
from broker.sources.versions.version import Version

HasStarted = Callable[[BundleWorkers], bool]
"""Whether a launcher has its first workers ready. Raises `BrokerError` if it has given up."""

log = logging.getLogger(__name__)


class Versions:
    def __init__(self, core: Core, effects: deque[Effect], has_started: HasStarted) -> None:
        self.in_force: Plan | None = None
        self.on_trial: Plan | None = None
        self.pinned: dict[str, Version] = {}
        self._core = core
        self._effects = effects
        self._has_started = has_started
        self._trials: dict[str, BundleWorkers] = {}
        self._launched: dict[BundleWorkers, bool] = {}
        """Those whose launcher has not ended, and whether it has been told to."""
        self._saved: list[Recorded] | None = []
        """None if the state folder may hold a snapshot that the record lacks."""
        self._writing: Copy | Save | None = None
        self._is_closed = False

    @property
    def is_saved(self) -> bool:
        return self._saved == self._record() and not isinstance(self._writing, Save)

    @property
    def has_launchers(self) -> bool:
        return bool(self._launched)

    def restore(self, record: Iterable[Recorded], plan: Plan) -> None:
        """Gives the core the first plan's versions, on trial, and every version of the last run."""
        self.on_trial = plan
        self._saved = None
        self._add_trials(plan.versions.values())
        for each in record:
            if each.is_pinned:
                self.pinned[each.bundle] = each.version
            if not self._core.version_named(each.bundle, each.version.name):
                self._core.add_version(each.bundle, each.table, each.version, on_trial=False)
        self._core.configure(plan.settings)

    # Trials

    def try_out(self, plan: Plan | None, now: float) -> None:
        """It takes the place of the plan on trial. A trial that the two have in common goes on."""
        unwanted = [name for name in self._trials if _ask_of(plan, name) != _ask_of(self.on_trial, name)]
        self.on_trial = plan
        self._core.reject([self._trials.pop(name) for name in unwanted], now)

    def is_ready(self) -> bool:
        """Whether the plan on trial can be put in force. Raises `BrokerError` if it never will.

        The first plan does not wait for a bundle whose server is down, unless that is so of them all.
        """
        trials = list(self._trials.values())
        is_first = self.in_force is None
        answering = [each for each in trials if not (is_first and _server_is_down(each))]
        starting = [each for each in answering or trials if not self._is_up(each)]
        return self.is_saved and not (starting or self._missing() or self._writing)

    def put_in_force(self) -> Plan:
        assert self.on_trial
        plan = self.on_trial
        for name, workers in self._trials.items():
            self._core.promote(workers)
            if _server_is_down(workers):
                message = "serving the other bundles until this one's server answers: %s"
                log.warning(message, workers.start_failure, extra={"bundle": name})
        self._core.configure(plan.settings)
        self._trials = {}
        self.on_trial = None
        self.in_force = plan
        self.pinned = dict(plan.versions)
        return plan

    def awaited(self) -> str:
        """A bundle that the plan on trial waits for, or ""."""
        return next(iter(self._missing() | self._trials), "")

    def needs(self, version: Version) -> bool:
        return version in self._missing().values()

    def _is_up(self, workers: BundleWorkers) -> bool:
        if self._has_started(workers):
            return True
        if not workers.failed_starts:
            return False
        served = workers.served
        if self._is_pinned(workers):
            del self.pinned[served.name]  # or no edit could mend it
        raise BrokerError(f'bundle "{served.name}": {workers.start_failure}')

    def _missing(self) -> dict[str, Version]:
        """The new versions of the plan on trial that the core has yet to be given."""
        wanted = self.on_trial.versions if self.on_trial else {}
        current = self.in_force.versions if self.in_force else {}
        return {name: each for name, each in wanted.items() if each != current.get(name) and name not in self._trials}

    def _add_trials(self, copies: Iterable[Version] = ()) -> None:
        kept = {each.name: each for each in (*copies, *(workers.served.version for workers in self._known()))}
        dropped = {(each.served.name, each.served.version) for each in self._launched.keys() - self._core.versions}
        for name, version in self._missing().items():
            if self.on_trial and version.name in kept and (name, version) not in dropped:
                table = self.on_trial.settings.bundles[name]
                self._trials[name] = self._core.add_version(name, table, kept[version.name])

    # The state folder and the launchers

    def copy_ended(self, copy: Version | None) -> None:
        self._writing = None
        self._saved = None
        self._add_trials([copy] if copy else [])

    def saved(self) -> None:
        self._writing = None

    def launcher_ended(self, workers: BundleWorkers) -> None:
        del self._launched[workers]

    def close(self) -> None:
        """Every launcher is to end, and the record is to hold only what the next broker needs."""
        self.on_trial = None
        self._is_closed = True
        if isinstance(self._writing, Copy):  # which may never return
            self.copy_ended(None)

    def catch_up(self, *, hands_over: bool) -> None:
        """Asks for whatever is out of step. The last run's workers are kept only after what can only be a crash."""
        self._add_trials()
        wanted = [] if self._is_closed else self._core.versions
        for workers in wanted:
            if workers not in self._launched:
                self._launched[workers] = False
                self._effects.append(StartLauncher(workers, renews=hands_over or not self._is_pinned(workers)))
        for workers, is_stopping in self._launched.items():
            if workers not in wanted and not is_stopping:
                self._launched[workers] = True
                self._effects.append(StopLauncher(workers))
        if self._writing is None and (writing := self._next_write()):
            self._writing = writing
            self._effects.append(writing)

    def _next_write(self) -> Copy | Save | None:
        record = self._record()
        if record != self._saved:
            self._saved = record
            return Save(record)
        kept = [each.version for each in record]
        return next((Copy(each) for each in self._missing().values() if each not in kept), None)

    def _record(self) -> list[Recorded]:
        record = []
        for workers in self._known():
            served = workers.served
            is_pinned = self._is_pinned(workers)
            if is_pinned or served.is_in_use or workers in self._launched or not self._is_closed:
                record.append(Recorded(served.name, served.version, served.table, is_pinned))
        return record

    def _is_pinned(self, workers: BundleWorkers) -> bool:
        return self.pinned.get(workers.served.name) == workers.served.version

    def _known(self) -> list[BundleWorkers]:
        return list(dict.fromkeys([*self._core.versions, *self._launched]))


def _server_is_down(workers: BundleWorkers) -> bool:
    return bool(workers.failed_starts) and workers.server_is_down


def _ask_of(plan: Plan | None, bundle: str) -> object:
    return (plan.versions.get(bundle), plan.settings.bundles.get(bundle)) if plan else None
