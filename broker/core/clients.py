"""Frames from clients: each is checked, then given to its episode's play, or answered here if there is none."""

import re

from broker.core.absence import Absences
from broker.core.aggregates import Aggregates
from broker.core.bundles import Bundles, Served
from broker.core.client_stream import ClientStream
from broker.core.loop import EffectLoop, OpenEpisode
from broker.episodes import (
    DEFAULT_JOB,
    MAX_ARGUMENT_BYTES,
    MAX_ID_LENGTH,
    MAX_NAME_LENGTH,
    MAX_TOOLS,
    NO_COOKIE,
    TOOL_NAME,
    BrokerError,
    EpisodeFailed,
    Failure,
    Kind,
    Output,
    Task,
)
from broker.play.effects import Write
from broker.play.play import Play, PlayState
from broker.play.requests import Call, Close, ListTools, Request, Seed, read_call, read_verify, reply_after_end
from broker.play.transcript import begin_transcript
from broker.wire import broker_pb2 as pb
from broker.wire import codec

_EPISODE_ID = re.compile(r"[A-Za-z0-9_-]{16,64}")
_UNKNOWN = "the broker does not know this episode: it restarted without it, or has long forgotten it."
_NO_ROOM_TO_WAIT = Failure(
    Kind.QUEUE_TIMEOUT, "its facade has no file descriptor left for it to wait for a slot. See the facade's log."
)


class Clients:
    def __init__(self, loop: EffectLoop, bundles: Bundles, absences: Absences, aggregates: Aggregates) -> None:
        self.draining = False
        self._loop = loop
        self._bundles = bundles
        self._absences = absences
        self._aggregates = aggregates

    def drain(self) -> None:
        """Masks every seed from now on."""
        self.draining = True

    def receive(self, stream: ClientStream, frame: pb.Request) -> None:
        kind = frame.WhichOneof("kind")
        try:
            if not stream.client:
                self._hello(stream, frame)
            elif frame.id in stream.waiting:
                pass  # asked twice on one stream; the first is answered
            elif kind in ("call", "verify", "list_tools"):
                self._ask(stream, frame, kind)
            elif kind == "aggregate":
                self._aggregates.ask(stream, frame)
            elif not _EPISODE_ID.fullmatch(frame.episode):
                raise EpisodeFailed(Kind.BAD_ROW, "an episode's id is 16 to 64 letters, digits, - or _.")
            elif kind == "seed":
                self._seed(stream, frame)
            elif kind == "close":
                self._close(stream, frame)
            elif kind == "abandon":
                self._abandon(stream, frame)
            else:
                raise EpisodeFailed(Kind.BAD_ROW, "this broker does not know that kind of request. Upgrade it.")
        except EpisodeFailed as failed:
            stream.port.send(pb.Reply(id=frame.id, failure=codec.encode_failure(failed.failure)))

    def hang_up(self, stream: ClientStream) -> None:
        """The stream has ended. If its client lives, it will ask everything again."""
        self._loop.disconnect_client(stream)
        for request_id in list(stream.waiting):
            self._withdraw(stream, request_id)

    def _hello(self, stream: ClientStream, frame: pb.Request) -> None:
        hello = frame.hello
        earlier = self._loop.clients.get(hello.client)
        if not 0 < len(hello.client) <= MAX_NAME_LENGTH:
            stream.port.cut("a stream begins with a hello that names its client")
        elif earlier and earlier.number > hello.stream:
            stream.port.cut("the client has a later stream")
        else:
            if earlier:
                earlier.port.cut("the client has dialled again")
                self.hang_up(earlier)
            stream.greet(hello)
            self._loop.connect_client(stream)
            self._absences.note_client(stream)
            stream.port.send(_done(frame))

    # Requests of an episode

    def _ask(self, stream: ClientStream, frame: pb.Request, kind: str) -> None:
        episode = self._loop.episodes.get(frame.episode)
        wants_whole = episode is not None and episode.served.wants_whole
        request = _read(stream.client, frame, kind, wants_whole)
        if episode is None:
            self._answer_after_end(stream, frame.episode, request)
        elif isinstance(request, Call) and (mistake := _mistake_in(request)):
            stream.port.send(pb.Reply(id=frame.id, output=codec.encode_output(mistake)))
        elif kind == "verify" and wants_whole and not frame.whole:
            stream.port.send(pb.Reply(id=frame.id, refusal=pb.REFUSAL_NEEDS_WHOLE))
        else:
            self._pass_on(stream, episode, request, needs_slot=not episode.play.has_slot)

    def _pass_on(self, stream: ClientStream, episode: OpenEpisode, request: Request, *, needs_slot: bool) -> None:
        stream.jobs.add(episode.pooled.job)
        if stream.take(episode.pooled.id, request, needs_slot=needs_slot):
            self._loop.tell(episode, Play.asked, request)
            if needs_slot and stream.is_overfull and episode.play.state is not PlayState.ENDED:
                self._loop.tell(episode, Play.masked, _NO_ROOM_TO_WAIT)
        else:
            stream.port.send(pb.Reply(id=request.id, refusal=pb.REFUSAL_TOO_MANY_HELD))
            self._loop.tell(episode, Play.withdrawn, request)

    def _answer_after_end(self, stream: ClientStream, episode_id: str, request: Request) -> None:
        verdict = self._loop.verdicts.get(episode_id)
        if verdict is None:
            raise EpisodeFailed(Kind.LOST, _UNKNOWN)
        self._loop.outbox.send_last(stream.port, reply_after_end(request, verdict), len(verdict.extra))

    def _close(self, stream: ClientStream, frame: pb.Request) -> None:
        failure = Failure(frame.close.kind[:MAX_NAME_LENGTH] or Kind.CLOSED, frame.close.reason)
        if episode := self._loop.episodes.get(frame.episode):
            close = Close(stream.client, frame.id, resends=False, failure=failure, by_model=frame.by_model)
            self._pass_on(stream, episode, close, needs_slot=False)
            return
        if self._loop.verdicts.get(frame.episode) is None:
            self._end_unknown(frame.episode, failure)
        self._loop.verdicts.close(frame.episode)
        self._loop.outbox.send_last(stream.port, _done(frame))

    def _end_unknown(self, episode_id: str, failure: Failure) -> None:
        """A client closes whatever it masks itself, such as an episode that a restart has made the broker forget."""
        verdict = codec.masked(failure)
        self._loop.end_unopened(episode_id, verdict)
        if failure.kind != Kind.CLOSED:
            self._loop.strays.add(episode_id, DEFAULT_JOB, verdict, self._loop.now)

    def _abandon(self, stream: ClientStream, frame: pb.Request) -> None:
        if episode := self._loop.episodes.get(frame.episode):
            self._loop.tell(episode, Play.abandoned, stream.client, frame.abandon)
        if frame.abandon.request in stream.waiting:
            self._withdraw(stream, frame.abandon.request)
        stream.port.send(_done(frame))

    def _withdraw(self, stream: ClientStream, request_id: int) -> None:
        episode_id, request = stream.waiting[request_id]
        stream.forget(request)
        self._loop.tell(self._loop.episodes[episode_id], Play.withdrawn, request)

    # Seeds

    def _seed(self, stream: ClientStream, frame: pb.Request) -> None:
        episode = self._loop.episodes.get(frame.episode)
        if episode is None and self._has_ended(frame):
            self._loop.outbox.send_last(stream.port, _done(frame))
        elif episode := episode or self._open(stream, frame):
            is_held_back = episode.pooled in episode.served.pooled.unanswered
            self._pass_on(stream, episode, Seed(stream.client, frame.id, frame.seed.resends), needs_slot=is_held_back)

    def _has_ended(self, frame: pb.Request) -> bool:
        """Only the id of a keyed seed can be an old one, so no other costs a look into the journal."""
        verdicts = self._loop.verdicts
        if verdicts.get(frame.episode, recent_only=not frame.seed.keyed) is None:
            return False
        if verdicts.is_closed(frame.episode):
            raise EpisodeFailed(Kind.CLOSED, "the episode has been closed, and cannot be seeded again.")
        return True

    def _open(self, stream: ClientStream, frame: pb.Request) -> OpenEpisode | None:
        """Enters a new episode in the pool, or else answers its seed."""
        loop = self._loop
        seed = frame.seed
        _check_size(seed)
        seed.job = seed.job or DEFAULT_JOB
        served = None
        try:
            served = self._served(seed)
            seed.recorded |= seed.implied and not served.is_gym_server
            if seed.recorded and not served.table.replay:
                raise EpisodeFailed(NO_COOKIE.kind, NO_COOKIE.reason)
            if served.wants_whole and not frame.whole:
                stream.port.send(pb.Reply(id=frame.id, refusal=pb.REFUSAL_NEEDS_WHOLE))
                return None
            task = self._task(served, seed)
        except EpisodeFailed as failed:
            loop.mask_seed(frame.episode, seed, served, failed.failure)
            loop.outbox.send_last(stream.port, _done(frame))
            return None
        pooled = loop.pool.seed(served.pooled, frame.episode, seed.job, task, loop.now, codec.decode_attempt(seed))
        play = Play(_first_entry(seed, served, task), served, loop.clients, loop.now)
        return loop.open(served, pooled, play, is_probe=seed.probe)

    def _served(self, seed: pb.Seed) -> Served:
        """Also names the bundle in the seed, for the journal."""
        try:
            served = self._bundles.named(seed.bundle)
        except BrokerError as error:
            raise EpisodeFailed(Kind.BAD_ROW, str(error)) from None
        seed.bundle = served.name
        return served

    def _task(self, served: Served, seed: pb.Seed) -> Task:
        """Also names the task in the seed, and drops a row that the source has no use for."""
        if not served.wants_whole:
            seed.task.row = b""
        if self.draining or served.retiring:
            what = "the broker is shutting down" if self.draining else f'bundle "{served.name}" has been removed'
            raise EpisodeFailed(Kind.SHUTDOWN, f"{what}, and takes no new episodes.")
        named = codec.decode_reference(seed.task)
        task = served.index.find(named) if served.index else named
        seed.task.index = task.index
        seed.task.task_id = codec.valid(task.task_id)
        return task


def _first_entry(seed: pb.Seed, served: Served, task: Task) -> Write:
    entry = pb.Event()
    seeded = entry.seeded
    seeded.seed.CopyFrom(seed)
    seeded.fingerprint = served.version.fingerprint
    seeded.version = served.version_name
    seeded.replay = served.table.replay
    prompts = begin_transcript(seeded, task, served.table.transcript_bytes)
    return Write(entry, binding=True, texts=prompts)


def _read(client: str, frame: pb.Request, kind: str, wants_whole: bool) -> Request:
    if kind == "call":
        return read_call(client, frame.id, frame.call)
    if kind == "verify":
        return read_verify(client, frame.id, frame.verify, whole=wants_whole)
    return ListTools(client, frame.id, resends=False)


def _done(frame: pb.Request) -> pb.Reply:
    return pb.Reply(id=frame.id, done=codec.SIGNAL)


def _check_size(seed: pb.Seed) -> None:
    names = (seed.bundle, seed.job, seed.task.split, *seed.shown.names)
    ids = (seed.task.task_id, seed.task.digest, seed.attempt.group)
    too_long = max(map(len, names)) > MAX_NAME_LENGTH or max(map(len, ids)) > MAX_ID_LENGTH
    if too_long or len(seed.shown.names) > MAX_TOOLS:
        raise EpisodeFailed(Kind.TOO_LARGE, f"the row has over {MAX_TOOLS} tools, or a name that is too long.")


def _mistake_in(call: Call) -> Output | None:
    if not TOOL_NAME.fullmatch(call.tool):
        return Output.unknown_tool(call.tool)
    if len(call.arguments) + len(call.key) > MAX_ARGUMENT_BYTES + MAX_NAME_LENGTH:
        return Output.arguments_too_large()
    return None
