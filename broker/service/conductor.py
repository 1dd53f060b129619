"""Carries out the pool's effects, and moves each open episode on, one command at a time.

Nothing here awaits, so every decision is made on a consistent state. What must survive a crash is journaled before it
is acted on: a seed before its answer, a slot before its first call, a verdict before its reply and its teardown, and,
where the episode may be replayed, each output before the model sees it.
"""

import logging
import time
from functools import partial

from broker.episodes import EpisodeFailed, Failure, Kind, Output
from broker.journal.writer import Journal
from broker.pool.pool import Pool
from broker.pool.state import Activate, Admit, Deploy, Grant, Mask, Slot, State, TearDown, Worker
from broker.service.calls import Delivery, Record, recovered
from broker.service.ledger import Phase
from broker.service.plays import Caller, Play, Request, Toolset, Verify, toolset
from broker.service.replay import Rescue
from broker.service.verdicts import Verdicts
from broker.wire import broker_pb2 as pb
from broker.wire import codec
from broker.wire.stream import Stream

_LOG_INTERVAL = 10.0
_ENDED = codec.encode_output(Output("The episode has ended.", is_error=True, done=True))
_KEY_REUSED = codec.encode_output(Output("This Idempotency-Key was used for another call.", is_error=True, status=422))

log = logging.getLogger(__name__)


def reply_after_end(request_id: int, verdict: pb.Verdict, *, verifies: bool) -> pb.Reply:
    if verifies:
        return pb.Reply(id=request_id, verdict=verdict)
    if verdict.HasField("failure"):
        return pb.Reply(id=request_id, failure=verdict.failure)
    return pb.Reply(id=request_id, output=_ENDED)


class Conductor:
    def __init__(self, pool: Pool, journal: Journal) -> None:
        self.pool = pool
        self.journal = journal
        self.plays: dict[str, Play] = {}
        self.verdicts = Verdicts(journal)
        self.rescue = Rescue()
        self.clients: dict[str, Caller] = {}
        """Streams that are up, by client."""
        self.workers: dict[Worker, Stream[pb.Command]] = {}
        """Streams that are ready, by worker."""
        self._applying = False
        self._spare_tools: dict[Slot, Toolset] = {}
        self._logged_at: dict[Kind | None, float] = {}

    # The pool's effects

    def apply(self) -> None:
        """Call after any event in the pool. An effect's own effects join the loop that is running."""
        if self._applying:
            return
        self._applying = True
        try:
            self._apply_all()
        finally:
            self._applying = False

    def _apply_all(self) -> None:
        effects = self.pool.effects
        while effects:
            effect = effects.popleft()
            if isinstance(effect, Deploy):
                self._deploy(effect.slot)
            elif isinstance(effect, TearDown):
                self._tear_down(effect.slot)
            elif play := self.plays.get(effect.episode.id):
                if isinstance(effect, Admit):
                    self._admit(play)
                elif isinstance(effect, Grant):
                    self._grant(play, effect.slot)
                elif isinstance(effect, Activate):
                    self.journal.after(play.ticket, partial(self._activate, play, play.episode.slot))
                else:
                    assert isinstance(effect, Mask)
                    self.mask(play, effect.failure)

    def _admit(self, play: Play) -> None:
        if play.unadmitted:
            play.ticket = self.journal.append(play.episode.id, play.unadmitted)
            play.unadmitted = None
        for request in play.seeds:
            self._reply(request, pb.Reply(id=request.id, done=codec.SIGNAL, whole=play.served.wants_whole))
        play.seeds.clear()

    def _grant(self, play: Play, slot: Slot) -> None:
        placed = pb.Placed(worker=slot.worker.id, slot=slot.number)
        play.ticket = self.journal.append(play.episode.id, pb.Event(placed=placed))
        play.tools = self._spare_tools.pop(slot, None)
        play.enter(Phase.DEPLOY, time.monotonic())
        for request in play.inbox:
            request.release()

    def _deploy(self, slot: Slot) -> None:
        self._command(slot, pb.Command(slot=slot.number, start=codec.encode_reference(slot.task)), len(slot.task.row))

    def _activate(self, play: Play, slot: Slot | None) -> None:
        if slot and play.episode.slot is slot and play.tools:
            play.ready = True
            self.journal.append(play.episode.id, pb.Event(started=codec.SIGNAL))
            try:
                play.offer(play.tools)
            except EpisodeFailed as failed:
                return self.mask(play, failed.failure)
            self.advance(play)

    def _tear_down(self, slot: Slot) -> None:
        self._spare_tools.pop(slot, None)
        close = pb.Command(slot=slot.number, close=codec.SIGNAL)
        self.journal.after(self.journal.latest, partial(self._command, slot, close))

    def _command(self, slot: Slot, command: pb.Command, size: int = 0) -> None:
        """Dropped while the worker is away: `resume` sends it again."""
        if stream := self.workers.get(slot.worker):
            stream.send(command, size)

    # An episode's progress

    def advance(self, play: Play) -> None:
        """Gives an unoccupied deployment its next command: a call to catch up on, or what the inbox asks."""
        records, now = play.calls.records, time.monotonic()
        while play.ready and not play.busy:
            if play.cursor < len(records) or play.scoring:
                scores = play.cursor == len(records)
                play.busy = True
                play.enter(Phase.SCORING if scores else Phase.TOOLS, now)
                self.pool.work(play.episode, now, scoring=scores)
                self._send_work(play)
            elif play.inbox:
                play.current = play.inbox.pop(0)
                try:
                    self._take(play, play.current)
                except EpisodeFailed as failed:
                    self.mask(play, failed.failure)
            else:
                play.enter(Phase.MODEL, now)
                self.pool.rest(play.episode, now)
                return self._clear_suspicion(play)

    def _send_work(self, play: Play) -> None:
        slot = play.episode.slot
        if slot and play.cursor < len(play.calls.records):
            record = play.calls.records[play.cursor]
            self._command(slot, pb.Command(slot=slot.number, step=record.step()), len(record.arguments))
        elif slot and (verify := play.scoring):
            score = pb.Verify(reply=verify.reply, request=verify.request)
            self._command(slot, pb.Command(slot=slot.number, score=score), len(verify.reply) + len(verify.request))

    def _take(self, play: Play, request: Request) -> None:
        asks = request.asks
        if isinstance(asks, Record):
            self._take_call(play, request, asks)
        elif isinstance(asks, Verify):
            play.calls.see(asks.seen, last=True)
            play.check_tools(asks.shown)
            play.scoring = asks
            self.journal.append(play.episode.id, pb.Event(scoring=codec.SIGNAL))
        elif play.tools:
            self._answer(play, pb.Reply(id=request.id, tools=play.tools.json), len(play.tools.json))

    def _take_call(self, play: Play, request: Request, new: Record) -> None:
        calls, assumed = play.calls, play.calls.assumed
        old = calls.original_of(new, resends=request.resends, parallel=request.parallel, clients=self.clients)
        if calls.assumed is not assumed:
            play.ticket = self.journal.append(play.episode.id, pb.Event(assumed_resend=calls.assumed[-1]))
        if old is None:
            self._record(play, new)
        elif not old.has_content_of(new):
            self._answer(play, pb.Reply(id=request.id, output=_KEY_REUSED))
        elif old.output is None:
            raise EpisodeFailed(Kind.UNCERTAIN_CALL, f"call {old.number} was sent again after its output was dropped.")
        else:
            old.client, old.request, old.at, old.delivery = new.client, new.request, new.at, Delivery.PRESUMED
            reply = pb.Reply(id=request.id, step=old.number, output=pb.Output.FromString(old.output))
            self._answer(play, reply, len(old.output))

    def _record(self, play: Play, record: Record) -> None:
        play.calls.add(record)
        self.journal.append(play.episode.id, pb.Event(called=record.step()))

    def _answer(self, play: Play, reply: pb.Reply, size: int = 0) -> None:
        if request := play.current:
            play.current = None
            self._reply(request, reply, size)

    def _reply(self, request: Request, reply: pb.Reply, size: int = 0) -> None:
        request.forget()
        self.journal.after(request.play.ticket, partial(request.caller.stream.send, reply, size))

    def _clear_suspicion(self, play: Play) -> None:
        if play.suspicion and (following := self.rescue.clear(play)):
            self.pool.attend(following.episode, time.monotonic())
            self.apply()

    # What workers report. After a reconnect a report may come twice, so each is checked against what is awaited.

    def report(self, slot: Slot, report: pb.Report, kind: str) -> None:
        play = self.plays.get(slot.episode.id) if slot.episode else None
        try:
            if kind == "closed":
                self.pool.closed(slot, time.monotonic())
            elif slot.state is State.STARTING:
                self._deploy_ended(slot, play, report, kind)
            elif play and kind == "output":
                self._output(play, report)
            elif play and kind == "verdict" and play.scoring:
                self.conclude(play, report.verdict)
            elif play and kind == "failure":
                failure = codec.decode_failure(report.failure)
                (self.lose if failure.kind == Kind.LOST else self.mask)(play, failure)
        except EpisodeFailed as failed:
            if play:
                self.mask(play, failed.failure)
            else:
                self.pool.discard(slot, time.monotonic())
        self.apply()

    def _deploy_ended(self, slot: Slot, play: Play | None, report: pb.Report, kind: str) -> None:
        now = time.monotonic()
        server_down = report.failure.kind == Kind.LOST
        if kind == "started":
            if play:
                play.tools = toolset(report.tools)
                self.rescue.server_is_up(play.served)
                self._catch_up(play, report.started)
            else:
                self._spare_tools[slot] = toolset(report.tools)
            self.pool.deployed(slot, now)
        elif kind == "full" or (server_down and play and self.rescue.waits_for_server(play, now)):
            if play:
                play.enter(Phase.QUEUE, now)
            self.pool.refused(slot, now)
        elif kind == "failure":
            failure = Failure(Kind.DEPLOY_FAILED if server_down else report.failure.kind, report.failure.reason)
            self.pool.deploy_failed(slot, failure, now)

    def _catch_up(self, play: Play, started: pb.Started) -> None:
        """After a restart, the worker knows of calls that the journal had not yet been given."""
        records = play.calls.records
        for step in started.steps[len(records) :]:
            self._record(play, recovered(step))
        if not play.replay and any(record.digest for record in records[len(started.steps) :]):
            raise EpisodeFailed(Kind.LOST, "its deployment did not survive the broker's restart.")
        play.cursor = max(0, len(started.steps) - 1)  # the last is asked again, for its output

    def _output(self, play: Play, report: pb.Report) -> None:
        if not (play.busy and report.step == play.cursor + 1 <= len(play.calls.records)):
            return
        record, output = play.calls.records[play.cursor], report.output.SerializeToString()
        play.busy, play.cursor = False, report.step
        if play.calls.answer(record, output):
            answered = pb.Answered(step=record.number, digest=record.digest)
            ticket = self.journal.append(play.episode.id, pb.Event(answered=answered))
            play.ticket = ticket if play.replay else play.ticket
            self._clear_suspicion(play)
        if report.tools:
            play.offer(toolset(report.tools))
        if (request := play.current) and request.asks is record:
            self._answer(play, pb.Reply(id=request.id, step=record.number, output=report.output), len(output))
        self.advance(play)

    def resume(self, worker: Worker) -> None:
        """Repeats whatever a worker that has been away was last told."""
        for slot in worker.held.values():
            if slot.state is State.STARTING:
                self._deploy(slot)
            elif slot.state is State.CLOSING:
                self._tear_down(slot)
            elif slot.episode and (play := self.plays[slot.episode.id]).busy:
                self._send_work(play)

    # Endings

    def lose(self, play: Play, failure: Failure) -> None:
        """The episode's deployment is gone. It is replayed if it may be, and masked otherwise."""
        try:
            self.rescue.lost(play, failure)
        except EpisodeFailed as failed:
            return self.mask(play, failed.failure)
        now = time.monotonic()
        play.ready, play.busy, play.cursor = False, False, 0
        play.enter(Phase.QUEUE, now)
        self.journal.append(play.episode.id, pb.Event(requeued=codec.encode_failure(failure)))
        self.pool.requeue(play.episode, now, aside=self.rescue.must_wait(play))
        self.apply()

    def mask(self, play: Play, failure: Failure) -> None:
        self.conclude(play, pb.Verdict(failure=codec.encode_failure(failure)))

    def conclude(self, play: Play, verdict: pb.Verdict) -> None:
        episode, now = play.episode, time.monotonic()
        if self.plays.pop(episode.id, None) is None:
            return
        if play.unadmitted:
            self.journal.append(episode.id, play.unadmitted)
        play.ready, play.unadmitted = False, None
        play.ticket = self.verdicts.add(episode.id, verdict)
        self._admit(play)  # a seed is never refused: its verify will say what happened
        for request in play.requests():
            reply = reply_after_end(request.id, verdict, verifies=isinstance(request.asks, Verify))
            self._reply(request, reply, len(verdict.extra))
        play.current = None
        play.inbox.clear()
        play.enter(play.phase, now)
        job = episode.lane.job.name
        play.served.ledger.add(job, verdict, play.spent, len(play.calls.records), play.replays)
        if verdict.HasField("failure"):
            self.log_mask(verdict.failure, episode.id, play.served.name, job)
        self.pool.end(episode, now)
        self._clear_suspicion(play)
        self.apply()

    def log_mask(self, failure: pb.Failure, episode: str, bundle: str, job: str) -> None:
        """One fault masks thousands, so each kind is logged now and then. The journal has them all."""
        kind, now = next((kind for kind in Kind if kind == failure.kind), None), time.monotonic()
        due = kind is not Kind.CLOSED and now - self._logged_at.get(kind, -_LOG_INTERVAL) >= _LOG_INTERVAL
        if due:
            self._logged_at[kind] = now
        subjects = {"episode": episode, "bundle": bundle, "job": job}
        log.log(
            logging.WARNING if due else logging.DEBUG, "masked (%s): %s", failure.kind, failure.reason, extra=subjects
        )
