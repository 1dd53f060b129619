"""What the launcher and its driver tell each other, pickled, over a socket pair that no other process holds."""

import pickle
import struct
from typing import NamedTuple

from broker.console.options import LogOptions
from broker.episodes import BrokerError
from broker.sources.spec import SourceSpec
from broker.workers.ray.needs import Needs, Node
from broker.workers.worker import Assignment

LENGTH = struct.Struct("!I")


class Connect(NamedTuple):
    """The first order."""

    address: str
    spec: SourceSpec


class Create(NamedTuple):
    worker: str
    needs: Needs


class RunWorker(NamedTuple):
    """Sent once the actor is `Placed`: run a worker in it."""

    assignment: Assignment
    logs: LogOptions
    drain_timeout: float


class Kill(NamedTuple):
    worker: str


class Connected(NamedTuple):
    own_address: str
    """This host's, as the cluster knows it."""
    nodes: list[Node]


class Placed(NamedTuple):
    worker: str
    node: str


class Ended(NamedTuple):
    worker: str
    cause: str
    """It follows "it", as in "was refused by Ray"."""


Order = Connect | Create | RunWorker | Kill
News = Connected | Placed | Ended | BrokerError


def encode(message: Order | News) -> bytes:
    body = pickle.dumps(message)
    return LENGTH.pack(len(body)) + body
