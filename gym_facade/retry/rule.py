"""Which masked rollouts are played again. A new try starts from the row, so nothing of the last one is in it."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from broker.episodes import Kind

DEFAULT_MAX_TRIES = 3
TRIES = "broker_tries"
"""The result's field that counts them. Trainers log its top-level numbers."""

_FINAL = (Kind.BAD_ROW, Kind.CLOSED, Kind.TOO_LARGE)
"""A bad row stays bad, and a cancel was meant. A model that saw itself losing could pass a limit to get a new try."""

Reply = TypeVar("Reply")


async def play_until_scored(
    play: Callable[[], Awaitable[Reply]], max_tries: int, result_in: Callable[[Reply], Any] = lambda reply: reply
) -> Reply:
    """The last try's reply. Its result is Gym's model of a verify's reply, or None if Gym gave the rollout up."""
    tries = 0
    while True:
        tries += 1
        reply = await play()
        result = result_in(reply)
        if result is None:
            return reply
        setattr(result, TRIES, tries)
        if tries == max_tries or not _deserves_another_try(result):
            return reply


def _deserves_another_try(result: object) -> bool:
    """An older Gym's model declares neither field."""
    return getattr(result, "mask_sample", False) and getattr(result, "failure_kind", None) not in _FINAL
