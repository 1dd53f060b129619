"""Timeouts at constant cost: things that share one timeout expire in the order in which they began."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Clock(Generic[Item]):
    def __init__(self) -> None:
        self.since: OrderedDict[Item, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self.since)

    def __contains__(self, item: Item) -> bool:
        return item in self.since

    def start(self, item: Item, now: float) -> None:
        self.since[item] = now
        self.since.move_to_end(item)

    def resume(self, item: Item, since: float) -> None:
        """Puts back an item that was among the oldest."""
        self.since[item] = since
        self.since.move_to_end(item, last=False)

    def stop(self, item: Item) -> bool:
        """Returns whether it was running."""
        return self.since.pop(item, None) is not None

    def oldest(self) -> Item:
        return next(iter(self.since))

    def newest(self) -> Item:
        return next(reversed(self.since))

    def expired(self, now: float, timeout: float) -> Iterator[Item]:
        """Yields each item that has run out. The caller stops its clock before asking for the next."""
        while self.since:
            item = self.oldest()
            if now - self.since[item] < timeout:
                return
            yield item
