"""A few numbers for each of the journal's episodes, in memory, so that a million are summed up in a moment.

They are kept in columns, in the order of the seeds. The index is never stored: it is read from the journal, and follows
it from there.
"""

import bisect
import math
from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

from broker.journal.rows import task_name
from broker.journal.store import SEED, Store
from broker.wire import broker_pb2 as pb

OPEN = 0
SCORED = 1
"""Each further state is a kind of mask."""


class Subject(NamedTuple):
    """What was played, and by whom."""

    bundle: str
    job: str
    version: str
    split: str
    task: str
    digest: str
    is_rollout: bool
    """A probe is none, and a recorded rollout was counted when it was played."""


class Index:
    def __init__(self, since: float = 0) -> None:
        """It leaves out what the journal holds from before that time."""
        self._since = since
        self._begin()

    def _begin(self) -> None:
        self.subjects: dict[Subject, int] = {}
        """Each with its number, which is also its place here."""
        self.kinds: dict[str, int] = {}
        """Of masks, each with its state."""
        self.seqs = array("q")
        self.times = array("d")
        self.subject_numbers = array("I")
        self.states = array("I")
        self.rewards = array("d")
        self._open: dict[str, int] = {}
        """Each episode's row."""
        self._read_up_to = 0
        self._first_kept = 0
        """The journal has forgotten the rows before this one."""

    def catch_up(self, store: Store, is_wanted: Callable[[], bool] = lambda: True) -> None:
        """Reads what is new, for as long as that is wanted."""
        self._first_kept = bisect.bisect_left(self.seqs, store.first_seq())
        if self._first_kept > len(self.seqs) / 2:
            self._begin()
        after = self._read_up_to or store.last_seq_before(self._since)
        for page in store.boundaries(after):
            for seq, episode, boundary, event in page:
                if boundary == SEED:
                    self._add(seq, episode, event)
                elif episode in self._open:
                    self._end(self._open.pop(episode), event.ended)
                self._read_up_to = seq
            if not is_wanted():
                return

    def rows(self, is_meant: Callable[[Subject], bool], since: float = 0, until: float = 0) -> Iterator[int]:
        """Oldest first. An `until` of 0 is no bound."""
        meant = list(map(is_meant, self.subjects))
        start = bisect.bisect_left(self.times, since, self._first_kept)
        stop = bisect.bisect_left(self.times, until or math.inf, start)
        return (row for row, number in enumerate(self.subject_numbers[start:stop], start) if meant[number])

    def _add(self, seq: int, episode: str, event: pb.Event) -> None:
        seeded = event.seeded
        seed = seeded.seed
        task = seed.task
        is_rollout = not (seed.probe or seed.recorded)
        subject = Subject(seed.bundle, seed.job, seeded.version, task.split, task_name(task), task.digest, is_rollout)
        self._open[episode] = len(self.seqs)
        self.seqs.append(seq)
        self.times.append(event.at)
        self.subject_numbers.append(self.subjects.setdefault(subject, len(self.subjects)))
        self.states.append(OPEN)
        self.rewards.append(0)

    def _end(self, row: int, verdict: pb.Verdict) -> None:
        if verdict.HasField("failure"):
            self.states[row] = self.kinds.setdefault(verdict.failure.kind, SCORED + 1 + len(self.kinds))
        else:
            self.states[row] = SCORED
            self.rewards[row] = verdict.reward
