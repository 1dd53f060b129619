"""The one loop that carries out effects.

Whatever happens to the broker happens inside `with loop.event(now)`. Its handler tells the pool or a play, and they
only queue effects. When the handler is done, the loop carries them out until none is left:

    a play's effect      writes to the journal, sends a frame, or is an event of the pool
    the pool's effect    sends a frame, or is an event of a play

So one event may lead to 16,384 masks, and each is a turn of this loop, never a deeper call. Nothing re-enters it.
Plays' effects go first, so that a verdict is in the journal before the teardown that the pool queued behind it.
"""

import logging
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple, Self, assert_never

from broker.core.bundles import Served
from broker.core.client_stream import ClientStream
from broker.core.incidents import IncidentKind, Incidents
from broker.core.interfaces import Connection, JournalWriter
from broker.core.outbox import Outbox
from broker.core.results import Results
from broker.core.verdicts import MaskLog, Verdicts
from broker.episodes import Failure, Kind
from broker.play.effects import (
    Acquit,
    Attend,
    End,
    Forget,
    GiveWay,
    PlayEffect,
    Repeat,
    Requeue,
    Respond,
    Rest,
    SetAside,
    Work,
    Write,
)
from broker.play.play import Arguments, Event, Impossible, Play
from broker.pool.effects import Activate, Admit, Deploy, Evict, Grant, Mask, PoolEffect, Remove, TearDown, TurnAway
from broker.pool.pool import Pool
from broker.pool.state import PooledEpisode, PooledWorker, Slot, SlotState
from broker.wire import broker_pb2 as pb
from broker.wire import codec

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class OpenEpisode:
    """What the pool and the play each know of one episode."""

    served: Served
    pooled: PooledEpisode
    play: Play
    is_probe: bool
    """It is left out of the results."""
    ticket: int = 0
    """Of its last binding entry in the journal."""


class Deployment(NamedTuple):
    """What a worker said of a slot that it has started."""

    tools: bytes
    steps: list[pb.Step]


class EffectLoop:
    def __init__(self, pool: Pool, journal: JournalWriter) -> None:
        self.pool = pool
        self.outbox = Outbox(journal)
        self.verdicts = Verdicts(journal)
        self.incidents = Incidents()
        self.strays = Results()
        """Of episodes that belong to no bundle."""
        self.now = 0.0
        """The time of the event in progress."""
        self.episodes: dict[str, OpenEpisode] = {}
        self.clients: dict[str, ClientStream] = {}
        """Those whose stream is up."""
        self._journal = journal
        self._workers: dict[PooledWorker, Connection[pb.Command]] = {}
        """Those that are ready for commands."""
        self._deployments: dict[Slot, Deployment] = {}
        """Of started slots that no episode plays in yet."""
        self._effects: deque[tuple[OpenEpisode, PlayEffect]] = deque()
        self._mask_log = MaskLog()
        self._in_event = False

    def event(self, now: float) -> Self:
        if self._in_event:
            raise RuntimeError("an event began inside another")
        self.now = now
        return self

    def __enter__(self) -> None:
        self._in_event = True

    def __exit__(self, *_: object) -> None:
        try:
            self._run()
        finally:
            self._in_event = False

    # What handlers use

    def tell(
        self, episode: OpenEpisode, event: Event[Arguments], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> None:
        """Gives a play an event. If that goes wrong, it costs this episode and no other."""
        try:
            effects = event(episode.play, self.now, *args, **kwargs)
        except Exception as error:
            subjects = {"episode": episode.pooled.id, "bundle": episode.served.name}
            log.error("gave up an episode: %r", error, exc_info=not isinstance(error, Impossible), extra=subjects)
            failure = Failure(Kind.BROKER_ERROR, f"the broker lost track of the episode: {error}.")
            effects = episode.play.masked(self.now, failure)
        for effect in effects:
            self._effects.append((episode, effect))

    def open(self, served: Served, pooled: PooledEpisode, play: Play, *, is_probe: bool) -> OpenEpisode:
        episode = OpenEpisode(served, pooled, play, is_probe)
        self.episodes[pooled.id] = episode
        return episode

    def end_unopened(self, episode_id: str, verdict: pb.Verdict, *, closed: bool = False) -> None:
        """The verdict on an episode that has no play: it was never seeded, or is not taken back after a restart."""
        self._journal.append(episode_id, pb.Event(ended=verdict))
        self.verdicts.keep(episode_id, verdict, closed=closed)

    def mask_seed(self, episode_id: str, seed: pb.Seed, served: Served | None, failure: Failure) -> None:
        """Ends an episode before it has entered the pool."""
        verdict = codec.masked(failure, served.components if served else ())
        verdict.version = served.version_name if served else ""
        self._journal.append(episode_id, pb.Event(seeded=pb.Seeded(seed=seed, version=verdict.version)))
        self.end_unopened(episode_id, verdict)
        self._mask_log.note(verdict.failure, episode_id, seed.bundle, seed.job, self.now)
        self.count_unopened(episode_id, seed, served, verdict)

    def count_unopened(self, episode_id: str, seed: pb.Seed, served: Served | None, verdict: pb.Verdict) -> None:
        if not seed.probe:
            results = served.results if served else self.strays
            results.add(episode_id, seed.job, verdict, self.now)

    def deployed(self, slot: Slot, deployment: Deployment) -> None:
        self._deployments[slot] = deployment
        self.pool.deployed(slot, self.now)

    def connect_client(self, stream: ClientStream) -> None:
        self.clients[stream.client] = stream

    def disconnect_client(self, stream: ClientStream) -> None:
        if self.clients.get(stream.client) is stream:
            del self.clients[stream.client]

    def without_client(self, jobs: set[str]) -> set[str]:
        return jobs.difference(*(stream.vouches_for(jobs) for stream in self.clients.values()))

    def connect_worker(self, worker: PooledWorker, connection: Connection[pb.Command]) -> None:
        """Commands are dropped while a worker is away, so it is told again whatever each slot was last told."""
        self._workers[worker] = connection
        for slot in worker.held.values():
            if slot.state is SlotState.STARTING:
                self._deploy(slot)
            elif slot.state is SlotState.CLOSING:
                self._tear_down(slot)
            elif slot.episode:
                self.tell(self.episodes[slot.episode.id], Play.reconnected)

    def disconnect_worker(self, worker: PooledWorker) -> None:
        self._workers.pop(worker, None)

    def is_connected(self, worker: PooledWorker) -> bool:
        return worker in self._workers

    # The loop

    def _run(self) -> None:
        while self._effects or self.pool.effects:
            if self._effects:
                self._do_for_play(*self._effects.popleft())
            else:
                self._do_for_pool(self.pool.effects.popleft())

    def _do_for_play(self, episode: OpenEpisode, effect: PlayEffect) -> None:
        pooled = episode.pooled
        match effect:
            case Write():
                ticket = self._journal.append(pooled.id, effect.entry, effect.texts)
                if effect.binding:
                    episode.ticket = ticket
            case Respond():
                stream = self.clients[effect.request.client]
                stream.forget(effect.request)
                self.outbox.send(episode.ticket, stream.connection, effect.reply, effect.size)
            case Work():
                self.pool.work(pooled, self.now, scoring=effect.command.HasField("score"))
                self._command_play(episode, effect)
            case Rest():
                self.pool.rest(pooled, self.now)
            case End():
                self._keep_verdict(episode, effect)
                self._close(episode)
            case Attend():
                self.pool.attend(pooled, self.now)
            case Repeat():
                self._command_play(episode, effect)
            case SetAside():
                self.pool.set_aside(pooled)
            case Requeue():
                self.incidents.note(IncidentKind.REPLAYED, self.now, bundle=episode.served.name, episode=pooled.id)
                self.pool.requeue(pooled, self.now, company=effect.company)
            case GiveWay():
                self.pool.give_way(pooled, self.now)
            case Acquit():
                self.pool.acquit(pooled, self.now)
            case Forget():
                self._close(episode)
            case _:
                assert_never(effect)

    def _do_for_pool(self, effect: PoolEffect) -> None:
        match effect:
            case Deploy():
                self._deploy(effect.slot)
            case TearDown():
                self._tear_down(effect.slot)
            case Remove():
                self.pool.remove_worker(effect.worker, self.now)
            case _ if episode := self.episodes.get(effect.episode.id):  # else it has ended since the pool decided
                self._pass_on(episode, effect)

    def _pass_on(self, episode: OpenEpisode, effect: Admit | Grant | Activate | TurnAway | Mask | Evict) -> None:
        match effect:
            case Admit():
                self.tell(episode, Play.admitted)
            case Grant():
                for request in episode.play.requests():
                    self.clients[request.client].note_slot(request)
                self.tell(episode, Play.placed, effect.slot.worker.id, effect.slot.number)
            case TurnAway():
                self.tell(episode, Play.turned_away, effect.reason)
            case Mask():
                self.tell(episode, Play.masked, effect.failure)
            case Activate() | Evict() if episode.pooled.slot is not effect.slot:
                pass  # the pool has ended the episode since, and its mask follows
            case Activate():
                self.tell(episode, Play.deployed, *self._deployments.pop(effect.slot))
            case Evict():
                self.tell(episode, Play.lost, effect.failure, effect.crowd)

    def _keep_verdict(self, episode: OpenEpisode, end: End) -> None:
        served = episode.served
        pooled = episode.pooled
        self.verdicts.keep(pooled.id, end.verdict, closed=end.closed)
        if not episode.is_probe:
            served.results.add(pooled.id, pooled.job, end.verdict, self.now, episode.play)
        if end.verdict.HasField("failure"):
            self._mask_log.note(end.verdict.failure, pooled.id, served.name, pooled.job, self.now)
        else:
            self.pool.scored(pooled, self.now)
            served.learn_components(end.verdict.components)

    def _close(self, episode: OpenEpisode) -> None:
        del self.episodes[episode.pooled.id]
        self.pool.end(episode.pooled, self.now)

    # Commands

    def _deploy(self, slot: Slot) -> None:
        if slot.state is SlotState.STARTING:  # else it was given up within the event that asked for it
            start = pb.Command(start=codec.encode_reference(slot.task))
            self._command(0, slot, start, len(slot.task.row))

    def _tear_down(self, slot: Slot) -> None:
        self._deployments.pop(slot, None)
        self._command(self._journal.latest, slot, pb.Command(close=codec.SIGNAL))

    def _command_play(self, episode: OpenEpisode, effect: Work | Repeat) -> None:
        assert episode.pooled.slot
        self._command(episode.ticket, episode.pooled.slot, effect.command, effect.size)

    def _command(self, ticket: int, slot: Slot, command: pb.Command, size: int = 0) -> None:
        connection = self._workers.get(slot.worker)
        if connection:
            command.slot = slot.number
            self.outbox.send(ticket, connection, command, size)
