"""An open episode as the service sees it, and the requests that wait on it."""

from __future__ import annotations

import functools
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from broker.episodes import EpisodeFailed, Kind
from broker.pool.state import Episode
from broker.service.bundles import Served
from broker.service.calls import CallLog, Record
from broker.service.ledger import Phase, no_time
from broker.wire import broker_pb2 as pb
from broker.wire import codec
from broker.wire.stream import Stream


class Toolset(NamedTuple):
    json: bytes
    names: frozenset[str]


@functools.lru_cache(maxsize=256)
def toolset(json: bytes) -> Toolset:
    """Shared between episodes, which mostly offer the same tools."""
    try:
        return Toolset(json, frozenset(tool.name for tool in codec.decode_tools(json)))
    except (ValueError, TypeError):
        raise EpisodeFailed(Kind.ENVIRONMENT_ERROR, "the worker sent a list of tools that cannot be read.") from None


@functools.lru_cache(maxsize=256)
def _shared(names: frozenset[str]) -> frozenset[str]:
    return names


def shown_in(message: pb.Seed | pb.Verify) -> frozenset[str] | None:
    return _shared(frozenset(message.shown.names)) if message.HasField("shown") else None


@dataclass(eq=False, slots=True)
class Caller:
    """One client stream."""

    stream: Stream[pb.Reply]
    client: str = ""
    number: int = 0
    since: float = field(default_factory=time.monotonic)
    max_held: int = 0
    held: int = 0
    waiting: dict[int, Request] = field(default_factory=dict)


class Verify(NamedTuple):
    """Copied out of its message, which would pin a whole batch in memory."""

    reply: str
    request: bytes
    shown: frozenset[str] | None
    seen: int | None


@dataclass(eq=False, slots=True)
class Request:
    caller: Caller
    id: int
    play: Play
    asks: Record | Verify | None
    """None for a seed or a list of tools."""
    resends: bool = False
    parallel: bool = False
    held: bool = False

    def release(self) -> None:
        """It no longer waits for a slot."""
        self.caller.held -= self.held
        self.held = False

    def forget(self) -> None:
        self.release()
        self.caller.waiting.pop(self.id, None)


@dataclass(eq=False, slots=True)
class Play:
    served: Served
    episode: Episode
    shown: frozenset[str] | None
    replay: bool
    unadmitted: pb.Event | None = None
    """The journal's first event, until the seed is answered."""
    calls: CallLog = field(default_factory=CallLog)
    ticket: int = 0
    """The journal's last event that must be safe before the episode says anything."""
    seeds: list[Request] = field(default_factory=list)
    inbox: list[Request] = field(default_factory=list)
    current: Request | None = None
    scoring: Verify | None = None
    tools: Toolset | None = None
    offered: frozenset[str] = frozenset()

    # Of the deployment that it has now.
    ready: bool = False
    busy: bool = False
    cursor: int = 0
    """How many of the calls it has answered."""

    replays: int = 0
    suspicion: int = 0
    """Deployments lost while working on this episode, since it last got further."""
    phase: Phase = Phase.QUEUE
    since: float = field(default_factory=time.monotonic)
    spent: list[float] = field(default_factory=no_time)

    def enter(self, phase: Phase, now: float) -> None:
        self.spent[self.phase] += now - self.since
        self.phase, self.since = phase, now

    def requests(self) -> list[Request]:
        return [*self.seeds, *filter(None, [self.current]), *self.inbox]

    def drop(self, request: Request) -> None:
        request.forget()
        if self.current is request:
            self.current = None
        for requests in (self.seeds, self.inbox):
            if request in requests:
                requests.remove(request)

    def offer(self, tools: Toolset) -> None:
        self.tools = tools
        self.offered = self.offered | tools.names if self.offered else tools.names
        self.check_tools(self.shown)

    def check_tools(self, shown: frozenset[str] | None) -> None:
        """A model that is not shown a tool would be scored on a task that it cannot do."""
        index = self.served.index
        if shown is not None and not self.offered <= shown and not (index and index.catalog.any_tool):
            missing = ", ".join(sorted(self.offered - shown))
            reason = f"the episode offers tools that the row does not show the model: {missing}. Export the rows again."
            raise EpisodeFailed(Kind.BAD_ROW, reason)
