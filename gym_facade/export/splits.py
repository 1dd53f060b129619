"""Which tasks to train on and which to validate on, as far as the names of a bundle's splits tell."""

from collections.abc import Iterable
from typing import NamedTuple

from broker.episodes import HELD_OUT, Catalog, Task, TaskIndex

TRAIN = "train"
VALIDATION = "validation"


class Data(NamedTuple):
    """What a run trains or validates on."""

    split: str
    rows: int


class Splits:
    """A bundle with no `train` split gets one: its first other split, without the tasks that are held out.

    Those tasks keep their own split and index, by which the broker knows them.
    """

    def __init__(self, catalog: Catalog) -> None:
        self.tasks: dict[str, list[Task]] = TaskIndex(catalog).splits
        self.roles: dict[str, str] = {}
        """The split for `TRAIN` and the one for `VALIDATION`, where there is one."""

        held_out = self._named(HELD_OUT)
        others = [split for split in self.tasks if split not in held_out]
        train = self._named([TRAIN])
        if train:
            self.roles[TRAIN] = train[0]
        elif others:
            unseen = self._without(others[0], held_out)
            # Where every task is held out, training on them beats a config that cannot start. The export says so.
            self.tasks[TRAIN] = unseen or self.tasks[others[0]]
            self.roles[TRAIN] = TRAIN
        if held_out:
            self.roles[VALIDATION] = held_out[0]

    def of(self, role: str) -> list[Task]:
        return self.tasks[self.roles[role]] if role in self.roles else []

    def count(self, role: str) -> int:
        return len(self.of(role))

    def train_on(self, tasks: list[Task]) -> None:
        if tasks:
            self.tasks[self.roles[TRAIN]] = tasks
        else:
            del self.tasks[self.roles.pop(TRAIN)]

    @property
    def leaked(self) -> int:
        """How many of the tasks to train on are validated on too."""
        if len(self.roles) < 2:
            return 0
        return self.count(TRAIN) - len(self._without(self.roles[TRAIN], [self.roles[VALIDATION]]))

    def _named(self, names: Iterable[str]) -> list[str]:
        return [split for name in names for split in self.tasks if split.lower() == name]

    def _without(self, split: str, others: list[str]) -> list[Task]:
        taken = {_identity(task) for other in others for task in self.tasks[other] if task.task_id}
        return [task for task in self.tasks[split] if _identity(task) not in taken]


def _identity(task: Task) -> tuple[str, str]:
    """With the prompt, because some sources number the tasks of each split from the start."""
    return task.task_id, task.prompt
