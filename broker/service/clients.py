"""The broker's side of a Play stream: each frame is checked, then answered or put in its episode's inbox."""

import re
import time

from broker.episodes import (
    DEFAULT_JOB,
    MAX_ARGUMENT_BYTES,
    MAX_NAME_LENGTH,
    TOOL_NAME,
    BrokerError,
    EpisodeFailed,
    Failure,
    Kind,
    Output,
    Task,
)
from broker.service.bundles import Bundles, Served
from broker.service.calls import record_of, seen_in
from broker.service.conductor import Conductor, reply_after_end
from broker.service.ledger import no_time
from broker.service.plays import Caller, Play, Request, Verify, shown_in
from broker.wire import broker_pb2 as pb
from broker.wire import codec
from broker.wire.stream import MAX_HEARTBEAT

MAX_INBOX = 256
MAX_TOOLS = 4096
_MAX_TASK_ID_LENGTH = 4096
_MIN_HEARTBEAT = 0.01
_EPISODE_ID = re.compile(r"[A-Za-z0-9_-]{16,64}")
_UNKNOWN = "the broker does not know this episode: it restarted without it, or has long forgotten it."


class Clients:
    def __init__(self, conductor: Conductor, bundles: Bundles) -> None:
        self.draining = False
        self._conductor = conductor
        self._bundles = bundles

    def receive(self, caller: Caller, frame: pb.Request) -> None:
        kind = frame.WhichOneof("kind")
        try:
            if not caller.client:
                self._hello(caller, frame)
            elif frame.id in caller.waiting:
                pass  # asked twice on one stream; the first is answered
            elif kind in ("call", "verify", "list_tools"):
                self._ask(caller, frame, kind)
            elif not _EPISODE_ID.fullmatch(frame.episode):
                raise EpisodeFailed(Kind.BAD_ROW, "an episode's id is 16 to 64 letters, digits, - or _.")
            elif kind == "seed":
                self._seed(caller, frame)
            elif kind == "close":
                self._close(caller, frame)
            elif kind == "abandon":
                self._abandon(caller, frame)
            else:
                raise EpisodeFailed(Kind.BAD_ROW, "this broker does not know that kind of request. Upgrade it.")
        except EpisodeFailed as failed:
            caller.stream.send(pb.Reply(id=frame.id, failure=codec.encode_failure(failed.failure)))

    def hang_up(self, caller: Caller) -> None:
        """The stream has ended. If its client lives, it will ask everything again."""
        if self._conductor.clients.get(caller.client) is caller:
            del self._conductor.clients[caller.client]
        for request in list(caller.waiting.values()):
            self._withdraw(request)

    def _hello(self, caller: Caller, frame: pb.Request) -> None:
        hello = frame.hello
        if not 0 < len(hello.client) <= MAX_NAME_LENGTH:
            return caller.stream.cut("a stream begins with a hello that names its client")
        if other := self._conductor.clients.get(hello.client):
            if other.number > hello.stream:
                return caller.stream.cut("the client has a later stream")
            other.stream.cut("the client has dialled again")
            self.hang_up(other)
        caller.client, caller.number, caller.max_held = hello.client, hello.stream, hello.max_held
        caller.stream.set_heartbeat(max(_MIN_HEARTBEAT, min(MAX_HEARTBEAT, hello.heartbeat or MAX_HEARTBEAT)))
        self._conductor.clients[caller.client] = caller
        caller.stream.send(pb.Reply(id=frame.id, done=codec.SIGNAL))

    def _ask(self, caller: Caller, frame: pb.Request, kind: str) -> None:
        conductor = self._conductor
        if (play := conductor.plays.get(frame.episode)) is None:
            if (verdict := conductor.verdicts.get(frame.episode)) is None:
                raise EpisodeFailed(Kind.LOST, _UNKNOWN)
            reply = reply_after_end(frame.id, verdict, verifies=kind == "verify")
            return self._send_when_safe(caller, reply, len(verdict.extra))
        request = Request(caller, frame.id, play, None, parallel=bool(play.current or play.inbox))
        if kind == "call":
            call = frame.call
            request.asks = record = record_of(call, caller.client, frame.id)
            request.resends = call.resends
            if mistake := _mistake_in(record.tool, record.arguments, record.key):
                return caller.stream.send(pb.Reply(id=frame.id, output=codec.encode_output(mistake)))
        elif kind == "verify":
            verify, whole = frame.verify, play.served.wants_whole
            if whole and not frame.whole:
                return caller.stream.send(pb.Reply(id=frame.id, refusal=pb.REFUSAL_NEEDS_WHOLE))
            request.asks = Verify(verify.reply, verify.request if whole else b"", shown_in(verify), seen_in(verify))
            request.resends = verify.resends
        if play.episode.slot is None and not self._hold(request):
            return self._leave_if_unattended(play)
        caller.waiting[request.id] = request
        play.inbox.append(request)
        if len(play.inbox) > MAX_INBOX:
            conductor.mask(play, Failure(Kind.TOO_LARGE, f"over {MAX_INBOX} requests came at once."))
        elif play.episode.slot is None:
            self._attend(play)
        else:
            conductor.advance(play)

    def _hold(self, request: Request) -> bool:
        """Counts a request that waits for a slot, or refuses it. Only a caller that will resend can be refused."""
        caller = request.caller
        if request.resends and caller.max_held:
            if caller.held >= caller.max_held:
                caller.stream.send(pb.Reply(id=request.id, refusal=pb.REFUSAL_TOO_MANY_HELD))
                return False
            request.held = True
            caller.held += 1
        return True

    def _attend(self, play: Play) -> None:
        if not self._conductor.rescue.must_wait(play):
            self._conductor.pool.attend(play.episode, time.monotonic())
            self._conductor.apply()

    def _withdraw(self, request: Request) -> None:
        request.play.drop(request)
        self._leave_if_unattended(request.play)

    def _leave_if_unattended(self, play: Play) -> None:
        conductor = self._conductor
        if play.requests() or conductor.rescue.is_isolated(play):
            return
        if play.unadmitted:  # nobody has been told of it, so it never was
            del conductor.plays[play.episode.id]
            conductor.pool.end(play.episode, time.monotonic())
            conductor.apply()
        else:
            conductor.pool.set_aside(play.episode)

    def _seed(self, caller: Caller, frame: pb.Request) -> None:
        conductor, seed = self._conductor, frame.seed
        if (play := conductor.plays.get(frame.episode)) is None:
            if conductor.verdicts.get(frame.episode, recent_only=not seed.keyed) is not None:
                if conductor.verdicts.is_closed(frame.episode):
                    raise EpisodeFailed(Kind.CLOSED, "the episode has been closed, and cannot be seeded again.")
                return self._send_when_safe(caller, pb.Reply(id=frame.id, done=codec.SIGNAL))
            if (play := self._open(caller, frame)) is None:
                return None
        if play.unadmitted is None:
            return self._send_when_safe(caller, pb.Reply(id=frame.id, done=codec.SIGNAL, whole=play.served.wants_whole))
        request = Request(caller, frame.id, play, None, seed.resends)
        if play.episode in play.served.slots.unanswered and not self._hold(request):
            return self._leave_if_unattended(play)
        caller.waiting[request.id] = request
        play.seeds.append(request)
        conductor.apply()

    def _open(self, caller: Caller, frame: pb.Request) -> Play | None:
        """Enters a new episode in the pool, or else answers its seed."""
        conductor, seed = self._conductor, frame.seed
        names = (seed.bundle, seed.job, seed.task.split, *seed.shown.names)
        if (
            len(names) > MAX_TOOLS
            or max(map(len, names)) > MAX_NAME_LENGTH
            or len(seed.task.task_id) > _MAX_TASK_ID_LENGTH
        ):
            raise EpisodeFailed(Kind.TOO_LARGE, f"the row has over {MAX_TOOLS} tools, or a name that is too long.")
        seed.job, served = seed.job or DEFAULT_JOB, None
        try:
            try:
                served = self._bundles.named(seed.bundle)
            except BrokerError as error:
                raise EpisodeFailed(Kind.BAD_ROW, str(error)) from None
            seed.bundle = served.name
            if served.wants_whole and not frame.whole:
                caller.stream.send(pb.Reply(id=frame.id, refusal=pb.REFUSAL_NEEDS_WHOLE))
                return None
            task = self._task(served, seed)
        except EpisodeFailed as failed:
            verdict = pb.Verdict(failure=codec.encode_failure(failed.failure))
            conductor.journal.append(frame.episode, pb.Event(seeded=pb.Seeded(seed=seed)))
            conductor.verdicts.add(frame.episode, verdict)
            conductor.log_mask(verdict.failure, frame.episode, seed.bundle, seed.job)
            if served:
                served.ledger.add(seed.job, verdict, no_time())
            self._send_when_safe(caller, pb.Reply(id=frame.id, done=codec.SIGNAL))
            return None
        episode = conductor.pool.seed(served.slots, frame.episode, seed.job, task, time.monotonic())
        seeded = pb.Seeded(seed=seed, fingerprint=served.fingerprint, replay=served.table.replay)
        play = conductor.plays[episode.id] = Play(
            served, episode, shown_in(seed), seeded.replay, pb.Event(seeded=seeded)
        )
        return play

    def _task(self, served: Served, seed: pb.Seed) -> Task:
        if not served.wants_whole:
            seed.task.row = b""
        if self.draining or served.retiring:
            what = "the broker is shutting down" if self.draining else f'bundle "{served.name}" has been removed'
            raise EpisodeFailed(Kind.SHUTDOWN, f"{what}, and takes no new episodes.")
        task = Task(seed.task.split, seed.task.index, seed.task.task_id, row=seed.task.row)
        task = served.index.find(task) if served.index else task
        seed.task.task_id = codec.valid(task.task_id)
        return task

    def _close(self, caller: Caller, frame: pb.Request) -> None:
        conductor = self._conductor
        failure = codec.encode_failure(codec.decode_failure(frame.close))
        failure.kind = failure.kind[:MAX_NAME_LENGTH] or Kind.CLOSED
        if play := conductor.plays.get(frame.episode):
            conductor.conclude(play, pb.Verdict(failure=failure))
        elif conductor.verdicts.get(frame.episode) is None:
            conductor.verdicts.add(frame.episode, pb.Verdict(failure=failure))
        conductor.verdicts.close(frame.episode)
        self._send_when_safe(caller, pb.Reply(id=frame.id, done=codec.SIGNAL))

    def _abandon(self, caller: Caller, frame: pb.Request) -> None:
        abandon = frame.abandon
        if request := caller.waiting.get(abandon.request):
            self._withdraw(request)
        if play := self._conductor.plays.get(frame.episode):
            play.calls.abandoned(caller.client, abandon)
        caller.stream.send(pb.Reply(id=frame.id, done=codec.SIGNAL))

    def _send_when_safe(self, caller: Caller, reply: pb.Reply, size: int = 0) -> None:
        journal = self._conductor.journal
        journal.after(journal.latest, lambda: caller.stream.send(reply, size))


def _mistake_in(tool: str, arguments: bytes, key: bytes) -> Output | None:
    if not TOOL_NAME.fullmatch(tool):
        return Output.unknown_tool(tool)
    return Output.arguments_too_large() if len(arguments) + len(key) > MAX_ARGUMENT_BYTES + MAX_NAME_LENGTH else None
