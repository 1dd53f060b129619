"""What the pool asks for. It has already changed its own state when it does."""

from typing import NamedTuple

from broker.episodes import Failure
from broker.pool.state import PooledEpisode, PooledWorker, Slot


class Admit(NamedTuple):
    """Answer the episode's seed."""

    episode: PooledEpisode


class Grant(NamedTuple):
    """The episode has this slot, which may still be starting."""

    episode: PooledEpisode
    slot: Slot


class Deploy(NamedTuple):
    slot: Slot


class Activate(NamedTuple):
    """The episode's slot can take calls."""

    episode: PooledEpisode
    slot: Slot


class TurnAway(NamedTuple):
    """The episode's deploy came to nothing, and it waits for another."""

    episode: PooledEpisode
    reason: str


class Mask(NamedTuple):
    """The pool has ended the episode."""

    episode: PooledEpisode
    failure: Failure


class TearDown(NamedTuple):
    slot: Slot


class Evict(NamedTuple):
    """The worker of the episode's slot is lost. End the episode, or requeue it."""

    episode: PooledEpisode
    slot: Slot
    failure: Failure
    crowd: int
    """How many episodes the worker had."""


class Remove(NamedTuple):
    """Every episode of the lost worker has been evicted. Call `remove_worker`."""

    worker: PooledWorker


PoolEffect = Admit | Grant | Deploy | Activate | TurnAway | Mask | TearDown | Evict | Remove
