"""The broker's life cycle, with no I/O and no clock of its own.

    opening -> starting -> serving -> stopping -> closing -> ending -> ended
                                   -> draining ->

    state      new seeds   is over when
    opening    wait        the last run's episodes are back, and the broker listens
    starting   wait        every bundle has its first workers
    serving    play        SIGTERM comes (stopping), or a drain or Ctrl-C (draining)
    stopping   wait        no episode is open, or at its deadline, when the open ones are left to the next broker
    draining   masked      no episode is open, or at its deadline, when the open ones are masked
    closing    as before   every slot is torn down. It is skipped if episodes are left
    ending     as before   the dismissed workers have ended, and the record is saved

1. Only a drain masks an episode that a next broker could finish for its trainer. A start that fails, or is sent
   SIGTERM, goes straight to ending. A drain overrides a stop.
2. A seed that waits has changed nothing, so its client gives it to the next broker.
3. A start and a reload both try a plan out (`versions.py`). One that fails changes nothing.
4. Every reload is answered once. One that comes early waits for the start. Of those that overlap, the last one that
   can be read is tried, and an earlier one shares its answer if their plans are equal.
5. Unless the broker hands over, a worker outlives it only if it holds a slot, and the next broker reads the sources
   afresh.

Each method that takes the time is an event. What must be done about it is appended to `effects`.
"""

import itertools
import logging
import math
from collections import deque
from collections.abc import Iterable
from enum import StrEnum, auto

from broker.console.options import split_address
from broker.core.clients import Admission
from broker.core.core import Core
from broker.core.lifecycle.effects import Accept, Announce, Effect, Exit, Read, Refuse
from broker.core.lifecycle.plans import Plan, Recorded
from broker.core.lifecycle.versions import HasStarted, Versions
from broker.core.recovery import LastRun
from broker.core.workers import BundleWorkers
from broker.episodes import TEARDOWN_TIMEOUT, BrokerError
from broker.settings.options import BrokerOptions
from broker.settings.reading import Settings
from broker.sources.versions.version import Version

_RELOADABLE = {"total_capacity", "drain_timeout", "job_timeout"}
_TOO_LATE = "the broker is shutting down, and cannot reload now."

log = logging.getLogger(__name__)


class State(StrEnum):
    OPENING = auto()
    STARTING = auto()
    SERVING = auto()
    STOPPING = auto()
    DRAINING = auto()
    CLOSING = auto()
    ENDING = auto()
    ENDED = auto()


_EARLY = (State.OPENING, State.STARTING)


class Lifecycle:
    def __init__(self, core: Core, settings: Settings, has_started: HasStarted) -> None:
        self.state = State.OPENING
        self.effects: deque[Effect] = deque()
        self._core = core
        self._settings = settings
        self._versions = Versions(core, self.effects, has_started)
        self._deadline = math.inf
        self._failure = ""
        self._numbers = itertools.count(1)
        self._newest = 0
        """The last reload whose plan was tried."""
        self._early: list[int] = []
        self._reading: set[int] = set()
        self._trying: list[int] = []
        self._once_saved: list[Effect] = []
        """What must not be said while a crash would undo it."""
        core.set_admission(Admission.LATER, 0)

    # Start-up

    def restore(self, record: Iterable[Recorded], plan: Plan, last_run: LastRun, now: float) -> None:
        """The plan's versions have their snapshots."""
        if self.state is State.OPENING:
            self._versions.restore(record, plan)
            self._core.recover(last_run, now)

    def listening(self, now: float) -> None:
        if self.state is State.OPENING:
            self.state = State.STARTING
            self._advance(now)

    def start_failed(self, cause: str, now: float) -> None:
        if self.state in _EARLY:
            self._failure = cause
            self._leave(now, keeps_idle=False)
            self._advance(now)

    # Reloads

    def reload(self, now: float) -> int:
        """Returns the number by which it is answered."""
        reload = next(self._numbers)
        if self.state in _EARLY:
            self._early.append(reload)
        elif self.state is State.SERVING:
            self._read(reload)
        else:
            self._refuse([reload], _TOO_LATE)
        return reload

    def read(self, reload: int, plan: Plan, now: float) -> None:
        if cause := self._objection(reload, plan):
            self.unreadable(reload, cause, now)
        elif reload in self._reading:
            self._reading.remove(reload)
            self._newest = max(self._newest, reload)
            if plan != self._versions.on_trial:
                awaited = self._versions.awaited()
                what = f'bundle "{awaited}" had not started' if awaited else "it was not in force yet"
                self._try_instead(plan, f"{what} when a newer config was reloaded.", now)
            self._trying.append(reload)
            self._advance(now)

    def unreadable(self, reload: int, cause: str, now: float) -> None:
        if reload in self._reading:
            self._reading.remove(reload)
            self._refuse([reload], cause)

    def _read(self, reload: int) -> None:
        self._reading.add(reload)
        self.effects.append(Read(reload))

    def _objection(self, reload: int, plan: Plan) -> str:
        for name in sorted(BrokerOptions.model_fields.keys() - _RELOADABLE):
            if getattr(plan.settings.options, name) != getattr(self._settings.options, name):
                return f"{name.replace('_', '-')} cannot change without a restart. Put it back, or restart."
        if reload < self._newest and plan != (self._versions.on_trial or self._versions.in_force):
            return "it was still being read when a newer config was reloaded."
        return ""

    def _try_instead(self, plan: Plan | None, cause: str, now: float) -> None:
        self._versions.try_out(plan, now)
        self._refuse(self._trying, cause)
        self._trying = []

    def _refuse(self, reloads: list[int], cause: str) -> None:
        if reloads:
            self.effects.append(Refuse(reloads, cause))

    def _judge_trial(self, now: float) -> None:
        try:
            if not self._versions.is_ready():
                return
        except BrokerError as error:
            if self.state is State.STARTING:
                self.start_failed(str(error), now)
            else:
                self._try_instead(None, str(error), now)
            return
        old = self._versions.in_force
        new = self._versions.put_in_force()
        self._settings = new.settings
        self._core.set_admission(Admission.OPEN, now)
        self._once_saved.append(Accept(self._trying, old, new) if old else Announce(is_serving=True))
        self._trying = []
        self.state = State.SERVING
        while self._early:
            self._read(self._early.pop(0))

    # Stopping

    def terminate(self, now: float) -> None:
        """SIGTERM. A second one brings the deadline forward."""
        if self.state in (State.STOPPING, State.DRAINING):
            self._deadline = now
        elif self.state is State.SERVING and not self._has_fixed_address():
            self.drain(None, now)
        elif self.state is State.SERVING:
            self._stop(now)
        elif self.state in _EARLY:
            self._unpin_unless_handing_over()
            self._leave(now, keeps_idle=self._hands_over())
        self._advance(now)

    def drain(self, timeout: float | None, now: float) -> None:
        if timeout is None:
            timeout = self._settings.options.drain_timeout
        if self.state is State.OPENING:
            self._leave(now, keeps_idle=False)
        elif self.state is State.DRAINING:
            self._deadline = min(self._deadline, now + timeout)
        elif self.state in (State.STARTING, State.SERVING, State.STOPPING):
            self._cease(Admission.NEVER, now)
            self._core.configure(self._settings)  # a stop may have paused the queue
            self._versions.pinned.clear()
            self._wait_for_episodes(State.DRAINING, timeout, now)
        self._advance(now)

    def _stop(self, now: float) -> None:
        settings = self._settings
        self._cease(Admission.NEXT_BROKER, now)
        self._unpin_unless_handing_over()
        if settings.options.ray and self._can_leave() and not all(each.replay for each in settings.bundles.values()):
            self._core.pause_queue()  # it can outlive this broker, and a slot on Ray cannot
        self._wait_for_episodes(State.STOPPING, 0 if self._hands_over() else settings.options.drain_timeout, now)

    def _cease(self, admission: Admission, now: float) -> None:
        """No new episodes, and no more reloads."""
        self._core.set_admission(admission, now)
        if self.state is State.SERVING:
            self._try_instead(None, _TOO_LATE, now)
            self._once_saved = [each for each in self._once_saved if not isinstance(each, Announce)]
            self.effects.append(Announce(is_serving=False))
        self._refuse([*self._early, *sorted(self._reading)], _TOO_LATE)
        self._early = []
        self._reading = set()

    def _wait_for_episodes(self, state: State, timeout: float, now: float) -> None:
        self.state = state
        self._deadline = now + timeout
        if self._core.open_episodes and timeout:
            log.info("draining: %d open episodes have %g s to finish", self._core.open_episodes, timeout)

    def _stop_waiting(self, now: float) -> None:
        if self.state is State.STOPPING and self._hands_over():
            self._leave(now, keeps_idle=True)
            return
        if self.state is State.STOPPING and self._can_leave():
            self._core.mask_deserted(now)  # they would hold slots that the next run of their job needs
        else:
            self._core.mask_all(now)
        if self._core.open_episodes:
            self._leave(now, keeps_idle=False)
        else:
            self._core.give_up_absent_workers(now)
            self.state = State.CLOSING
            self._deadline = now + TEARDOWN_TIMEOUT

    def _leave(self, now: float, *, keeps_idle: bool) -> None:
        self._cease(Admission.NEXT_BROKER, now)
        self._core.leave(now, keeps_idle=keeps_idle)
        if self._core.open_episodes or keeps_idle:
            log.info("leaving %d open episodes to the next broker", self._core.open_episodes)
        self._end()

    def _end(self) -> None:
        self._versions.close()
        self.state = State.ENDING

    def _unpin_unless_handing_over(self) -> None:
        if not self._hands_over():
            self._versions.pinned.clear()

    def _hands_over(self) -> bool:
        return self._settings.options.hand_over and self._can_leave()

    def _can_leave(self) -> bool:
        """Without a whole journal the next broker would mask every episode, so they had better end here."""
        return self._settings.options.journal and not self._core.journal_error

    def _has_fixed_address(self) -> bool:
        """Otherwise no client would find the next broker."""
        _, port = split_address(self._settings.options.listen)
        return port != 0

    # The state folder, the launchers and the clock

    def copied(self, copy: Version, now: float) -> None:
        if self.state not in (State.ENDING, State.ENDED):
            self._versions.copy_ended(copy)
            self._advance(now)

    def copy_failed(self, version: Version, cause: str, now: float) -> None:
        if self.state not in (State.ENDING, State.ENDED):
            if self._versions.needs(version):
                self._try_instead(None, cause, now)
            self._versions.copy_ended(None)
            self._advance(now)

    def saved(self, now: float) -> None:
        self._versions.saved()
        self._advance(now)

    def launcher_ended(self, workers: BundleWorkers, now: float) -> None:
        self._versions.launcher_ended(workers)
        self._advance(now)

    def tick(self, elapsed: float, now: float) -> None:
        if self.state not in (State.OPENING, State.ENDED):
            self._core.tick(elapsed, now)
            if self.state in (State.STARTING, State.SERVING) and self._versions.on_trial:
                self._judge_trial(now)
            self._advance(now)

    def _advance(self, now: float) -> None:
        """Makes every transition that is due."""
        core = self._core
        if self.state in (State.OPENING, State.ENDED):
            return
        is_due = now >= self._deadline or not core.has_episodes_to_finish
        if self.state in (State.STOPPING, State.DRAINING) and is_due:
            self._stop_waiting(now)
        if self.state is State.CLOSING and (not core.pool.held or now >= self._deadline):
            core.close(now)
            self._end()
        self._versions.catch_up(hands_over=self._settings.options.hand_over)
        if self._versions.is_saved:
            self.effects.extend(self._once_saved)
            self._once_saved = []
            if self.state is State.ENDING and not self._versions.has_launchers:
                self.state = State.ENDED
                self.effects.append(Exit(self._failure))
