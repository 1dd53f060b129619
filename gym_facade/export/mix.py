"""The rows of several bundles as one run's. Every task is there, and some are repeated to give a bundle its share."""

import heapq
from collections.abc import Iterator, Sequence

from broker.episodes import BrokerError

MAX_ROWS = 1_000_000
"""Unless there are more tasks than that."""


def rows_for_each(tasks: Sequence[int], weights: Sequence[float | None]) -> list[int]:
    """With no weights, each task is one row. Otherwise a bundle that has none weighs 1."""
    if not any(weights):
        return list(tasks)
    shares = [(weight or 1) if count else 0 for count, weight in zip(tasks, weights, strict=True)]
    unit = max((count / share for count, share in zip(tasks, shares, strict=True) if count), default=0)
    rows = [round(unit * share) for share in shares]
    if sum(rows) > max(MAX_ROWS, sum(tasks)):
        raise BrokerError(
            f"these weights take {sum(rows):,} rows to give every task its turn, which is over {MAX_ROWS:,}. "
            "Give the bundle with the most tasks a larger weight."
        )
    return rows


def interleaved(rows: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Each row's bundle, and its number among that bundle's. Any stretch has the shares of the whole."""

    def spread(bundle: int) -> Iterator[tuple[float, int, int]]:
        return (((number + 0.5) / rows[bundle], bundle, number) for number in range(rows[bundle]))

    return ((bundle, number) for _, bundle, number in heapq.merge(*map(spread, range(len(rows)))))
