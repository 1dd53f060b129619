"""One bundle's warm episodes: those wished for, and the spares that are deployed and not yet claimed."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from broker.episodes import Task
from broker.pool.clock import Clock
from broker.pool.state import Slot


@dataclass(eq=False, slots=True)
class Wish:
    task: Task


Item = TypeVar("Item", Wish, Slot)


class Shelf(Generic[Item]):
    """Items in order of age, and by task."""

    def __init__(self) -> None:
        self.clock: Clock[Item] = Clock()
        self._by_task: dict[Task, dict[Item, None]] = {}

    def __len__(self) -> int:
        return len(self.clock)

    def add(self, item: Item, now: float) -> None:
        self.clock.start(item, now)
        self._by_task.setdefault(item.task, {})[item] = None

    def discard(self, item: Item) -> None:
        if self.clock.stop(item):
            same = self._by_task[item.task]
            del same[item]
            if not same:
                del self._by_task[item.task]

    def take(self, task: Task) -> Item | None:
        item = next(iter(self._by_task.get(task, ())), None) if self._by_task else None
        if item is not None:
            self.discard(item)
        return item


class Warmth:
    def __init__(self) -> None:
        self.wishes: Shelf[Wish] = Shelf()
        self.spares: Shelf[Slot] = Shelf()
