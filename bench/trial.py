"""Runs a workload's contenders in turn, round after round, so that a slow spell of the machine falls on them all."""

import asyncio
import gc
import itertools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.meter import Figures
from bench.results import FEWEST_ROUNDS, PEERS, Results


@dataclass(frozen=True)
class Trial:
    runner: asyncio.Runner
    results: Results
    path: Path
    """Where the results are saved after each workload."""
    quick: bool
    ours_only: bool

    def size(self, full, quick):
        return quick if self.quick else full

    def start(self, **starters: Callable[[], Awaitable]) -> dict[str, Any]:
        """Starts these contenders side by side, and gives them by name."""
        wanted = {name: start for name, start in starters.items() if not (self.ours_only and name in PEERS)}

        async def start_all():
            return dict(zip(wanted, await asyncio.gather(*(start() for start in wanted.values())), strict=True))

        return self.runner.run(start_all())

    def compare(
        self,
        benchmark,
        entrants: Mapping[str, Any],
        play: Callable[[Any], Awaitable[Figures]],
        rounds: int = FEWEST_ROUNDS,
        stagger: float | None = None,
    ) -> None:
        """Records `play` of each entrant. With `stagger` they overlap, and start that many seconds apart."""
        found: dict[str, list[Figures]] = {name: [] for name in entrants}
        orders = itertools.cycle([list(entrants), list(reversed(entrants))])

        async def record(name, delay=0):
            await asyncio.sleep(delay)
            found[name].append(await play(entrants[name]))

        async def overlapping(order):
            await asyncio.gather(*(record(name, place * stagger) for place, name in enumerate(order)))

        def one_round():
            order = next(orders)
            if stagger is None:
                for name in order:
                    gc.collect()
                    self.runner.run(record(name))
            else:
                self.runner.run(overlapping(order))

        benchmark.pedantic(one_round, rounds=self.size(rounds, 1))
        benchmark.extra_info.update(found)
        self.results.workloads[workload_of(benchmark.name)] = found
        self.results.save(self.path)


def workload_of(test: str) -> str:
    return test.removeprefix("test_").replace("[", "_").removesuffix("]")
