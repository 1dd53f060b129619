"""Frames from clients: each is checked, then given to its episode's play, or answered here if there is none."""

import hashlib
import re
from enum import Enum, auto

from broker.core.aggregates import Aggregates
from broker.core.bundles import Bundles
from broker.core.client_stream import ClientStream
from broker.core.loop import EffectLoop, OpenEpisode
from broker.core.reclaim import Reclaimer
from broker.core.seeds import take_seed
from broker.episodes import (
    CLOSED,
    DEFAULT_JOB,
    MAX_ARGUMENT_BYTES,
    MAX_NAME_LENGTH,
    TOOL_NAME,
    EpisodeFailed,
    Failure,
    Kind,
    Output,
)
from broker.play.forfeit import heed_own_verifies
from broker.play.play import Play, PlayState
from broker.play.reconcile import reply_after_end
from broker.play.requests import Call, Close, ListTools, Request, Seed, read_call, read_verify
from broker.wire import broker_pb2 as pb
from broker.wire import codec

_EPISODE_ID = re.compile(r"[A-Za-z0-9_-]{16,64}")
_UNKNOWN = "the broker does not know this episode: it restarted without it, or has long forgotten it."
_NO_ROOM_TO_WAIT = Failure(
    Kind.QUEUE_TIMEOUT, "its facade has no file descriptor left for it to wait for a slot. See the facade's log."
)


class Admission(Enum):
    """When a new seed becomes an episode."""

    OPEN = auto()
    LATER = auto()
    NEXT_BROKER = auto()
    NEVER = auto()

    @property
    def seeds_wait(self) -> bool:
        return self in (Admission.LATER, Admission.NEXT_BROKER)


class Clients:
    def __init__(self, loop: EffectLoop, bundles: Bundles, reclaimer: Reclaimer, aggregates: Aggregates) -> None:
        self.admission = Admission.OPEN
        self._loop = loop
        self._bundles = bundles
        self._reclaimer = reclaimer
        self._aggregates = aggregates
        self._early_seeds: dict[tuple[ClientStream, int], pb.Request] = {}
        """Those that wait for admission, oldest first. Nothing is written of them, and they have no episode."""

    def offer_early_seeds(self) -> None:
        seeds = self._early_seeds
        self._early_seeds = {}
        for (stream, request_id), frame in seeds.items():
            _, request = stream.waiting[request_id]
            stream.forget(request)
            self.receive(stream, frame)

    def receive(self, stream: ClientStream, frame: pb.Request) -> None:
        kind = frame.WhichOneof("kind")
        try:
            if not stream.client:
                self._hello(stream, frame)
            elif frame.id in stream.waiting:
                pass  # asked twice on one stream; the first is answered
            elif kind in ("call", "list_tools"):
                self._ask(stream, frame, kind)
            elif kind == "aggregate":
                self._aggregates.ask(stream, frame)
            elif not _EPISODE_ID.fullmatch(frame.episode):
                raise EpisodeFailed(Kind.BAD_ROW, "an episode's id is 16 to 64 letters, digits, - or _.")
            elif kind == "seed":
                self._seed(stream, frame)
            elif kind == "verify":
                self._verify(stream, frame)
            elif kind == "close":
                self._close(stream, frame)
            elif kind == "abandon":
                self._abandon(stream, frame)
            else:
                raise EpisodeFailed(Kind.BAD_ROW, "this broker does not know that kind of request. Upgrade it.")
        except EpisodeFailed as failed:
            stream.connection.send(pb.Reply(id=frame.id, failure=codec.encode_failure(failed.failure)))

    def hang_up(self, stream: ClientStream) -> None:
        """The stream has ended. If its client lives, it will ask everything again."""
        self._loop.disconnect_client(stream)
        for request_id in list(stream.waiting):
            self._withdraw(stream, request_id)

    def _hello(self, stream: ClientStream, frame: pb.Request) -> None:
        hello = frame.hello
        earlier = self._loop.clients.get(hello.client)
        if not 0 < len(hello.client) <= MAX_NAME_LENGTH:
            stream.connection.cut("a stream begins with a hello that names its client")
        elif earlier and earlier.number > hello.stream:
            stream.connection.cut("the client has a later stream")
        else:
            if earlier:
                earlier.connection.cut("the client has dialled again")
                self.hang_up(earlier)
            stream.greet(hello)
            self._loop.connect_client(stream)
            self._reclaimer.note_client(stream)
            stream.connection.send(_done(frame))

    # Requests of an episode

    def _verify(self, stream: ClientStream, frame: pb.Request) -> None:
        verify = frame.verify
        if verify.HasField("receipt") and verify.receipt.episode != frame.episode:
            self._end(frame.episode, CLOSED)  # the model seeded it after a verify of its own, so it counts for nothing
            frame.episode = verify.receipt.episode
        is_known = not verify.HasField("seed") or frame.episode in self._loop.episodes
        if is_known or self._loop.verdicts.get(frame.episode) or self._open(stream, frame, verify.seed):
            self._ask(stream, frame, "verify")

    def _ask(self, stream: ClientStream, frame: pb.Request, kind: str) -> None:
        episode = self._loop.episodes.get(frame.episode)
        wants_whole = episode is not None and episode.served.wants_whole
        request = _read(stream.client, frame, kind, wants_whole)
        if episode is None:
            self._answer_after_end(stream, frame, request)
        elif isinstance(request, Call) and (mistake := _mistake_in(request)):
            stream.connection.send(pb.Reply(id=frame.id, output=codec.encode_output(mistake)))
        elif kind == "verify" and wants_whole and not frame.whole:
            stream.connection.send(pb.Reply(id=frame.id, refusal=pb.REFUSAL_NEEDS_WHOLE))
        else:
            self._pass_on(stream, episode, request, needs_slot=not episode.play.has_slot)

    def _pass_on(self, stream: ClientStream, episode: OpenEpisode, request: Request, *, needs_slot: bool) -> None:
        stream.jobs.add(episode.pooled.job)
        if stream.take(episode.pooled.id, request, needs_slot=needs_slot):
            self._loop.tell(episode, Play.asked, request)
            if needs_slot and stream.is_overfull and episode.play.state is not PlayState.ENDED:
                self._loop.tell(episode, Play.masked, _NO_ROOM_TO_WAIT)
        else:
            stream.connection.send(pb.Reply(id=request.id, refusal=pb.REFUSAL_TOO_MANY_HELD))
            self._loop.tell(episode, Play.withdrawn, request)

    def _answer_after_end(self, stream: ClientStream, frame: pb.Request, request: Request) -> None:
        verdict = self._loop.verdicts.get(frame.episode)
        if verdict is None:
            raise EpisodeFailed(Kind.LOST, _UNKNOWN)
        reply = reply_after_end(request, verdict)
        if reply.verdict.HasField("unplayed"):
            self._verify(stream, _for_new_episode(frame, verdict.unplayed))
        else:
            self._loop.outbox.send_last(stream.connection, reply, len(verdict.extra))

    def _close(self, stream: ClientStream, frame: pb.Request) -> None:
        failure = Failure(frame.close.kind[:MAX_NAME_LENGTH] or Kind.CLOSED, frame.close.reason)
        if episode := self._loop.episodes.get(frame.episode):
            seed = _seed_of(episode) if frame.by_model else None
            close = Close(stream.client, frame.id, resends=False, failure=failure, seed=seed)
            self._pass_on(stream, episode, close, needs_slot=False)
        else:
            self._end(frame.episode, failure)
            self._loop.verdicts.close(frame.episode)
            self._loop.outbox.send_last(stream.connection, _done(frame))

    def _end(self, episode_id: str, failure: Failure) -> None:
        """A client closes whatever it masks itself, such as an episode that a restart has made the broker forget."""
        if episode := self._loop.episodes.get(episode_id):
            self._loop.tell(episode, Play.masked, failure)
        elif self._loop.verdicts.get(episode_id) is None:
            verdict = codec.masked(failure)
            self._loop.end_unopened(episode_id, verdict)
            if failure.kind != Kind.CLOSED:
                self._loop.strays.add(episode_id, DEFAULT_JOB, verdict, self._loop.now)

    def _abandon(self, stream: ClientStream, frame: pb.Request) -> None:
        if episode := self._loop.episodes.get(frame.episode):
            self._loop.tell(episode, Play.abandoned, stream.client, frame.abandon)
        if frame.abandon.request in stream.waiting:
            self._withdraw(stream, frame.abandon.request)
        stream.connection.send(_done(frame))

    def _withdraw(self, stream: ClientStream, request_id: int) -> None:
        episode_id, request = stream.waiting[request_id]
        stream.forget(request)
        if self._early_seeds.pop((stream, request_id), None) is None:
            self._loop.tell(self._loop.episodes[episode_id], Play.withdrawn, request)

    # Seeds

    def _seed(self, stream: ClientStream, frame: pb.Request) -> None:
        is_known = frame.episode in self._loop.episodes or self._has_ended(frame)
        if not (is_known or self._open(stream, frame, frame.seed)):
            return
        if episode := self._loop.episodes.get(frame.episode):
            is_held_back = episode.pooled in episode.served.pooled.unanswered
            self._pass_on(stream, episode, Seed(stream.client, frame.id, frame.seed.resends), needs_slot=is_held_back)
        else:
            self._loop.outbox.send_last(stream.connection, _done(frame))

    def _is_early(self, seed: pb.Seed) -> bool:
        if self.admission is not Admission.OPEN:
            return self.admission.seeds_wait
        return seed.bundle in self._bundles and self._bundles[seed.bundle].on_trial

    def _keep_early(self, stream: ClientStream, frame: pb.Request) -> None:
        """It counts against `max_held`, or such seeds would take the connections that open episodes need."""
        resends = frame.seed.resends or frame.verify.resends
        if stream.take(frame.episode, Seed(stream.client, frame.id, resends), needs_slot=resends):
            self._early_seeds[stream, frame.id] = frame
        else:
            stream.connection.send(pb.Reply(id=frame.id, refusal=pb.REFUSAL_TOO_MANY_HELD))

    def _has_ended(self, frame: pb.Request) -> bool:
        """Only the id of a keyed seed can be an old one, so no other costs a look into the journal."""
        verdicts = self._loop.verdicts
        if verdicts.get(frame.episode, recent_only=not frame.seed.keyed) is None:
            return False
        if verdicts.is_closed(frame.episode):
            raise EpisodeFailed(Kind.CLOSED, "the episode has been closed, and cannot be seeded again.")
        return True

    def _open(self, stream: ClientStream, frame: pb.Request, seed: pb.Seed) -> bool:
        """Returns False if the frame must wait, or has been refused."""
        if self._is_early(seed):
            self._keep_early(stream, frame)
            return False
        is_taken = take_seed(self._loop, self._bundles, frame, seed, draining=self.admission is Admission.NEVER)
        if not is_taken:
            stream.connection.send(pb.Reply(id=frame.id, refusal=pb.REFUSAL_NEEDS_WHOLE))
        return is_taken


def _seed_of(episode: OpenEpisode) -> pb.Seed:
    task = codec.encode_reference(episode.pooled.task)
    shown = codec.encode_names(episode.play.shown)
    return pb.Seed(bundle=episode.served.name, job=episode.pooled.job, task=task, shown=shown)


def _for_new_episode(frame: pb.Request, seed: pb.Seed) -> pb.Request:
    """An episode that was closed before any call has earned what a new one of its task earns without calls."""
    frame.episode = hashlib.blake2b(frame.episode.encode(), digest_size=16).hexdigest()  # the same for every verify
    frame.verify.seed.CopyFrom(seed)
    if frame.verify.HasField("receipt"):
        frame.verify.receipt.episode = frame.episode
    return frame


def _read(client: str, frame: pb.Request, kind: str, wants_whole: bool) -> Request:
    if kind == "call":
        return read_call(client, frame.id, frame.call)
    if kind == "verify":
        verify = read_verify(client, frame.id, frame.verify, whole=wants_whole)
        if frame.verify.seed.implied:
            heed_own_verifies(verify)
        return verify
    return ListTools(client, frame.id, resends=False)


def _done(frame: pb.Request) -> pb.Reply:
    return pb.Reply(id=frame.id, done=codec.SIGNAL)


def _mistake_in(call: Call) -> Output | None:
    if not TOOL_NAME.fullmatch(call.tool):
        return Output.unknown_tool(call.tool)
    if len(call.arguments) + len(call.key) > MAX_ARGUMENT_BYTES + MAX_NAME_LENGTH:
        return Output.arguments_too_large()
    return None
