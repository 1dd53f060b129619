"""Plays every rollout that is missing, a number of them at once."""

import asyncio
from collections.abc import Callable, Sequence

from broker.episodes import BrokerError
from broker.evaluation.problems import Problem
from broker.evaluation.rollout import Rollout, Show, Table
from broker.evaluation.summary import Summary
from broker.rows.row import Fields


async def play_missing(
    table: Table,
    problems: Sequence[Problem],
    summary: Summary,
    *,
    at_once: int,
    show: Show | None,
    on_end: Callable[[Fields], None],
) -> None:
    """Only one rollout at a time is shown, so that it can be read."""
    missing = (
        (task_index, rollout_index)
        for task_index in range(len(problems))
        for rollout_index in range(summary.repeats)
        if not summary.has(task_index, rollout_index)
    )
    lanes = min(at_once, len(problems) * summary.repeats - summary.scored)
    server = table.server

    async def play_in_turn(show: Show) -> None:
        async with server.connection() as connection:
            for task_index, rollout_index in missing:
                line = await Rollout(table, connection, problems[task_index], show).play(task_index, rollout_index)
                summary.add(line)
                on_end(line)
                if server.last_refusal and not server.has_answered and summary.masks.total() >= lanes:
                    raise BrokerError(f"the model server has taken no request, and {server.last_refusal}")

    try:
        async with asyncio.TaskGroup() as group:
            for lane in range(lanes):
                group.create_task(play_in_turn(show if show and not lane else lambda *_: None))
    except* BrokerError as errors:
        raise errors.exceptions[0] from None
