"""Runs a workload's contenders in turn, round after round, so that a slow spell of the machine falls on them all."""

import asyncio
import gc
import itertools
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from bench.meter import Figures
from bench.results import PEERS, Results


@dataclass(frozen=True)
class Trial:
    runner: asyncio.Runner
    results: Results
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
        rounds: int,
        once: Collection[str] = (),
    ) -> None:
        """Records `play` of each entrant under the benchmark's name. Those in `once` are too slow for more rounds."""
        found: dict[str, list[Figures]] = {name: [] for name in entrants}
        numbers = itertools.count()

        def one_round():
            order = list(entrants) if next(numbers) % 2 == 0 else reversed(entrants)
            for name in order:
                if not (found[name] and name in once):
                    gc.collect()
                    found[name].append(self.runner.run(play(entrants[name])))

        benchmark.pedantic(one_round, rounds=self.size(rounds, 1))
        benchmark.extra_info.update(found)
        self.results.workloads[benchmark.name.removeprefix("test_").replace("[", "_").removesuffix("]")] = found
