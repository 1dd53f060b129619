"""What each worker asks of Ray, and what a cluster's nodes can give."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from broker.episodes import MIB, BrokerError
from broker.settings.options import BundleTable

_FINEST = 0.0001
"""The least of a resource that Ray counts."""
_NOT_CUSTOM = {
    "cpu": "Use --ray-cpus.",
    "memory": "Use --ray-memory.",
    "gpu": "A worker never holds a GPU, so leave it out.",
    "object_store_memory": "A worker uses none, so leave it out.",
}


@dataclass(frozen=True)
class Node:
    address: str
    resources: Mapping[str, float]
    grouped: bool
    """It belongs to a group of nodes, as those that an autoscaler manages do."""


@dataclass(frozen=True)
class Needs:
    cpus: float
    memory: int
    """In bytes."""
    custom: Mapping[str, float]

    @classmethod
    def of(cls, table: BundleTable) -> Self:
        if table.ray_cpus and not _FINEST <= table.ray_cpus < math.inf:
            raise BrokerError(f"ray-cpus is {table.ray_cpus:g}, but it must be 0, or a number from {_FINEST} up.")
        return cls(table.ray_cpus, table.ray_memory * MIB, _parse(table.ray_resources))

    def room_on(self, node: Node) -> float:
        """Workers that would fit if nothing else ran there."""
        needs = {"CPU": self.cpus, "memory": self.memory, **self.custom}
        fits = (round(node.resources.get(name, 0) / need, 6) // 1 for name, need in needs.items() if need)
        return min(fits, default=math.inf)

    def __str__(self) -> str:
        memory = [f"{self.memory // MIB} MiB of memory"] if self.memory else []
        return ", ".join([f"{self.cpus:g} CPU", *memory, *(f"{name}={n:g}" for name, n in self.custom.items())])


def _parse(resources: str) -> dict[str, float]:
    custom: dict[str, float] = {}
    for entry in filter(None, map(str.strip, resources.split(","))):
        name, _, text = map(str.strip, entry.partition("="))
        try:
            amount = float(text)
        except ValueError:
            amount = math.nan
        if not name or not _FINEST <= amount < math.inf:
            raise BrokerError(f'ray-resources has "{entry}". Write NAME=N, where N is a number from {_FINEST} up.')
        if fix := _NOT_CUSTOM.get(name.lower()):
            raise BrokerError(f'ray-resources has "{name}", which is not a custom resource. {fix}')
        if name in custom:
            raise BrokerError(f'ray-resources has "{name}" twice. Keep one.')
        custom[name] = amount
    return custom
