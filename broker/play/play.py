"""One episode's life, from its seed to its verdict: every state and transition, with no I/O and no clock.

    SEEDING --admitted--> QUEUED --placed--> DEPLOYING --deployed--> RESTING <--> CALLING
                            ^                    |                      |
                            +---- turned_away ---+                      +-------> SCORING --scored--> ENDED
                            +---- lost, deserted or to be rebuilt, with replay, from any state that has a slot

Any state may also go to ENDED with a failure. Each public method is an event: it takes the time, and returns effects.

1. Requests wait in an inbox and are taken one at a time, so a deployment has at most one command. Each gets one reply,
   unless it is withdrawn.
2. A call runs at most once on a deployment. A request that repeats a call gets the output that was kept; `calls.py`
   has the rules for telling a resend from a new call.
3. What must survive a crash is in the journal before anyone hears of it: the seed before its answer, the slot before
   its first command, the verdict before its reply and the teardown and, with replay, each output before the model sees
   it. Without replay, calls are journaled late, and a restarted broker learns the last ones from the worker.
4. With replay, an episode that loses its deployment goes back to the queue, and the next deployment runs its calls
   again before anything new. An output that differs from the one that the model saw masks the episode.
   An episode that is lost in its first deploy goes back even without replay, since the model has seen nothing of it.
5. An episode that keeps being lost is masked only once it is shown to be the cause; `crash_blame.py` has the rules.
6. Only the calls in the verify's transcript are scored. If others have run, the episode is rebuilt from the transcript
   on a new deployment, or masked; `reconcile.py` has the rules.
7. A close that may be the model's doing does not spare it its score: the episode is scored as it stands. One that
   has had no call is not worth a deploy, since no verify may follow. Its verdict keeps its seed for one that does.
8. After a broken stream a worker may report a thing twice, or late. Such reports change nothing.
9. Any other event that its state does not allow raises `Impossible`. Whoever sent it then masks this one episode.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from enum import StrEnum, auto
from typing import Concatenate, NamedTuple, ParamSpec, Protocol, Self

from broker.episodes import EpisodeFailed, Failure, Kind, Output
from broker.play.calls import CallLog, ConnectedClient, Record
from broker.play.crash_blame import CrashBlame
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
from broker.play.phases import Phase, Stopwatch
from broker.play.reconcile import Rebuild, TranscriptNeeded, can_rebuild_from, disagreement, reply_after_end, sign
from broker.play.requests import Call, Close, Request, Seed, Verify
from broker.play.texts import TextBudget
from broker.play.tools import Names, Toolset, check_shown, shown_in, toolset
from broker.wire import broker_pb2 as pb
from broker.wire import codec

MAX_INBOX = 256
_UNPLAYED = Failure(Kind.CLOSED, "the episode was closed before its first call.")
_KEY_REUSED = codec.encode_output(Output("This Idempotency-Key was used for another call.", is_error=True, status=422))


class PlayState(StrEnum):
    SEEDING = auto()
    """Its seed has not been answered, so nobody knows of it."""
    QUEUED = auto()
    DEPLOYING = auto()
    RESTING = auto()
    """Deployed, and waiting for the model."""
    CALLING = auto()
    """The worker runs a call, for the first time or in a replay."""
    SCORING = auto()
    ENDED = auto()


SEEDING, QUEUED, DEPLOYING, RESTING, CALLING, SCORING, ENDED = PlayState
_WAITING = (SEEDING, QUEUED)
_PLACED = (DEPLOYING, RESTING, CALLING, SCORING)
_OPEN = (*_WAITING, *_PLACED)
_PHASES = {
    QUEUED: Phase.QUEUE,
    DEPLOYING: Phase.DEPLOY,
    RESTING: Phase.MODEL,
    CALLING: Phase.TOOLS,
    SCORING: Phase.SCORING,
}


class Impossible(Exception):
    """An event that cannot happen in the episode's state."""


class BundleFacts(Protocol):
    """What a play reads of its bundle. Any of it may change while the play is open."""

    @property
    def version_name(self) -> str: ...
    @property
    def replay_attempts(self) -> int: ...
    @property
    def any_tool(self) -> bool: ...
    @property
    def wants_whole(self) -> bool: ...
    @property
    def components(self) -> Collection[str]: ...


class _Waiting(NamedTuple):
    request: Request
    since: float
    parallel: bool
    """It came while another was waiting."""


Arguments = ParamSpec("Arguments")
_Transition = Callable[Concatenate["Play", float, Arguments], None]
Event = Callable[Concatenate["Play", float, Arguments], list[PlayEffect]]


def _event(*states: PlayState) -> Callable[[_Transition[Arguments]], Event[Arguments]]:
    """Makes a transition an event of these states. `EpisodeFailed` from within it masks the episode."""

    def decorate(transition: _Transition[Arguments]) -> Event[Arguments]:
        @functools.wraps(transition)
        def event(play: "Play", now: float, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> list[PlayEffect]:
            if play.state not in states:
                raise Impossible(f'"{transition.__name__}" cannot happen while an episode is {play.state.name}')
            try:
                transition(play, now, *args, **kwargs)
            except EpisodeFailed as failed:
                play._mask(now, failed.failure)
            effects = play._effects
            play._effects = []
            return effects

        return event

    return decorate


class Play:
    __slots__ = (
        "_blame",
        "_bundle",
        "_current",
        "_effects",
        "_first",
        "_follows_transcript",
        "_has_been_deployed",
        "_inbox",
        "_offered",
        "_ran",
        "_rebuild",
        "_texts",
        "_tools",
        "_verify",
        "calls",
        "replay",
        "replays",
        "shown",
        "state",
        "stopwatch",
    )

    def __init__(self, first: Write, bundle: BundleFacts, clients: Mapping[str, ConnectedClient], now: float) -> None:
        seeded = first.entry.seeded
        self.state = SEEDING
        self.calls = CallLog(clients)
        self.stopwatch = Stopwatch(now)
        self.replay = seeded.replay
        self.replays = 0
        self._bundle = bundle
        self._first: Write | None = first
        """The journal's first entry, until it is written."""
        self._effects: list[PlayEffect] = []
        self._inbox: list[_Waiting] = []
        self._current: Request | None = None
        """The request that has been taken and not yet answered."""
        self._verify: Verify | None = None
        """Once one has been taken, the episode is scored even if its caller goes."""
        self._follows_transcript = seeded.seed.recorded
        """Its calls come from its verify, and not from requests of their own."""
        self._rebuild: Rebuild | None = None
        """From when such a verify is taken, until the last of its calls has run."""
        self._tools = Toolset(b"[]", frozenset())
        self.shown = shown_in(seeded.seed)
        self._offered: Names = self._tools.names
        """In any turn so far."""
        self._ran = 0
        """How many of the calls the present deployment has answered."""
        self._has_been_deployed = False
        self._blame = CrashBlame()
        self._texts = TextBudget(seeded.transcript_room)

    @classmethod
    def restored(
        cls,
        entries: list[pb.Event],
        bundle: BundleFacts,
        clients: Mapping[str, ConnectedClient],
        now: float,
        *,
        placed: bool,
    ) -> Self:
        """From the journal of the broker's last run. If it has a slot, the worker is asked to deploy it as ever."""
        play = cls(Write(entries[0]), bundle, clients, now)
        play._first = None
        play._has_been_deployed = placed  # it may have been, and have run calls that the journal lacks
        play._enter(now, DEPLOYING if placed else QUEUED)
        for entry in entries:
            match entry.WhichOneof("kind"):
                case "called":
                    play.calls.restore(entry.called, now)
                case "answered":
                    play.calls.restore_answer(entry.answered)
                    play._texts.restore(entry.answered)
                case "scoring":
                    play._texts.has_reply = True
                case "assumed_resend":
                    play.calls.assumed_resend |= entry.assumed_resend
                case "rebuilding":
                    play._forget_calls()
                case "requeued" if entry.requeued.kind:
                    play.replays += 1
        return play

    @property
    def has_slot(self) -> bool:
        return self.state in _PLACED

    @property
    def has_been_used(self) -> bool:
        return bool(self._inbox or self.calls.records or self._verify)

    def requests(self) -> list[Request]:
        """Those that wait for a reply."""
        waiting = [each.request for each in self._inbox]
        return [self._current, *waiting] if self._current else waiting

    # From clients

    @_event(*_OPEN)
    def asked(self, now: float, request: Request) -> None:
        if isinstance(request, Seed) and self.state is not SEEDING:
            self._confirm(request)
            return
        self._inbox.append(_Waiting(request, now, parallel=bool(self._current or self._inbox)))
        if isinstance(request, Close) and (verdict := self._verdict_for(request)):
            self._end(now, verdict, closed=True)
        elif len(self._inbox) > MAX_INBOX:
            raise EpisodeFailed(Kind.TOO_LARGE, f"over {MAX_INBOX} requests came at once.")
        elif self.state is RESTING:
            self._advance(now)
        elif self.state in _WAITING and not isinstance(request, Seed):
            self._effects.append(Attend())

    @_event(*_OPEN)
    def withdrawn(self, now: float, request: Request) -> None:
        """The request's caller has gone, or was hung up on. A call that has begun runs on."""
        if self._current is request:
            self._current = None
        self._inbox = [each for each in self._inbox if each.request is not request]
        if self._current or self._inbox:
            return
        if self.state is SEEDING:
            self.state = ENDED
            self._effects.append(Forget())
        elif self.state is QUEUED:
            self._effects.append(SetAside())

    @_event(*_OPEN)
    def abandoned(self, now: float, client: str, abandon: pb.Abandon) -> None:
        """A reply did not reach its HTTP caller, or may not have."""
        self.calls.abandoned(client, abandon)

    # From the pool

    @_event(SEEDING)
    def admitted(self, now: float) -> None:
        self._write_seed()
        self._enter(now, QUEUED)
        for each in self._inbox:
            if isinstance(each.request, Seed):
                self._confirm(each.request)
        self._inbox = [each for each in self._inbox if not isinstance(each.request, Seed)]
        if self._inbox:
            self._effects.append(Attend())

    @_event(QUEUED)
    def placed(self, now: float, worker: str, slot: int) -> None:
        self._effects.append(Write(pb.Event(placed=pb.Placed(worker=worker, slot=slot)), binding=True))
        self._enter(now, DEPLOYING)

    @_event(*_OPEN)
    def masked(self, now: float, failure: Failure) -> None:
        self._mask(now, failure)

    @_event(DEPLOYING)
    def turned_away(self, now: float, reason: str) -> None:
        """Its deploy came to nothing, and the pool will give it another."""
        self._effects.append(Write(pb.Event(requeued=pb.Failure(reason=reason))))
        self._enter(now, QUEUED)

    @_event(*_PLACED)
    def deserted(self, now: float, failure: Failure) -> None:
        """Its caller seems to have gone, and others want its slot. That masks it only if it could not be rebuilt."""
        if not self._has_played():
            self._has_been_deployed = False
        elif not self.replay:
            raise EpisodeFailed(failure.kind, failure.reason)
        self._effects.append(Write(pb.Event(requeued=pb.Failure(reason=failure.reason))))
        self._effects.append(GiveWay())
        self._enter(now, QUEUED)

    # From its worker

    @_event(DEPLOYING)
    def deployed(self, now: float, tools: bytes, steps: list[pb.Step]) -> None:
        """`steps` are those that the deployment has already run, for a broker that has restarted since."""
        records = self.calls.records
        for step in steps[len(records) :]:
            self._write_call(self.calls.restore(step, now))
        if not self.replay and any(record.digest for record in records[len(steps) :]):
            raise EpisodeFailed(Kind.LOST, "its deployment did not survive the broker's restart.")
        self._has_been_deployed = True
        self._ran = max(0, len(steps) - 1)  # the last is asked for again, and the worker has kept its output
        self._effects.append(Write(pb.Event(started=codec.SIGNAL)))
        self._offer(toolset(tools))
        self._advance(now)

    @_event(RESTING, CALLING, SCORING)
    def answered(self, now: float, report: pb.Report) -> None:
        if report.step <= self._ran:
            return
        if self.state is not CALLING or report.step != self._ran + 1:
            raise Impossible(f"its worker answered call {report.step}, which it was not given")
        record = self.calls.records[self._ran]
        output = report.output.SerializeToString()
        self._ran += 1
        if self.calls.answer(record, output, report.output.text):
            self._write_answer(record, report.output)
            self._acquit()
        if self._rebuild:
            self._rebuild.check(record, report.output.text)
        if report.tools:
            self._offer(toolset(report.tools))
        if self._current is record.call:
            self._reply(pb.Reply(step=record.number, output=report.output), len(output))
        self._advance(now)

    @_event(RESTING, CALLING, SCORING)
    def scored(self, now: float, verdict: pb.Verdict) -> None:
        if self.state is not SCORING:
            return  # the broker's last run asked for it. The worker keeps it until the verify is resent.
        assert self._verify
        if verdict.HasField("failure"):
            verdict.components.update(dict.fromkeys(self._bundle.components, 0.0))
        else:
            sign(verdict, self._verify, self.calls)
        self._end(now, verdict)

    @_event(*_PLACED)
    def lost(self, now: float, failure: Failure, crowd: int = 1) -> None:
        """The deployment is gone, as one of `crowd` that went together."""
        if self._has_been_deployed and not self.replay:
            raise EpisodeFailed(failure.kind, failure.reason)
        attempts = self._bundle.replay_attempts
        if self._blame.lost(at_work=self._is_at_new_work(), crowd=crowd, replays=self.replays, attempts=attempts):
            raise EpisodeFailed(Kind.LOST, f"{failure.reason} It was lost again on each of {self.replays} replays.")
        self._requeue(now, failure)

    @_event(RESTING, CALLING, SCORING)
    def reconnected(self, now: float) -> None:
        """Its worker has been away, and may have missed the last command, or we its report."""
        if self.state is not RESTING:
            self._effects.append(Repeat(*self._command()))

    # Moving on

    def _advance(self, now: float) -> None:
        """Gives a free deployment its next command: a call to catch up on, or what the inbox asks."""
        records = self.calls.records
        while self._inbox and self._ran == len(records) and not self._verify:
            self._take(now, self._inbox.pop(0))
        if self.state is QUEUED:  # to be rebuilt
            return
        if self._rebuild and self._ran == len(records):
            self._follow(now, self._rebuild)
        if self._ran < len(records) or self._verify:
            self._enter(now, CALLING if self._ran < len(records) else SCORING)
            self._effects.append(Work(*self._command()))
        else:
            self._enter(now, RESTING)
            self._effects.append(Rest())
            self._acquit()

    def _command(self) -> tuple[pb.Command, int]:
        if self.state is CALLING:
            record = self.calls.records[self._ran]
            command = pb.Command()
            record.fill(command.step)
            return command, len(record.call.arguments)
        assert self._verify
        score = pb.Verify(reply=self._verify.reply, request=self._verify.whole)
        return pb.Command(score=score), len(self._verify.reply) + len(self._verify.whole)

    def _take(self, now: float, waiting: _Waiting) -> None:
        request = waiting.request
        self._current = request
        if isinstance(request, Call):
            self._take_call(request, waiting.since, waiting.parallel)
        elif isinstance(request, Verify):
            try:
                self._take_verify(now, request)
            except TranscriptNeeded:
                self._reply(pb.Reply(refusal=pb.REFUSAL_NEEDS_TRANSCRIPT))
        elif not isinstance(request, Close):
            self._reply(pb.Reply(tools=self._tools.json), len(self._tools.json))
        elif self._bundle.wants_whole or self._follows_transcript:  # so only the verify can end it
            self._reply(pb.Reply(done=codec.SIGNAL))
        else:
            self.calls.check_complete(None)
            self._begin_scoring(Verify.for_close(request))

    def _take_verify(self, now: float, verify: Verify) -> None:
        self._check_shown(verify.shown)
        if not self._follows_transcript:
            self.calls.check_complete(verify.seen)
            failure = disagreement(self.calls, verify)
            if failure is None:
                self._begin_scoring(verify)
                return
            if not (self.replay and can_rebuild_from(verify)):
                raise EpisodeFailed(failure.kind, failure.reason)
            self._requeue(now, failure)
            self._effects.append(Write(pb.Event(rebuilding=codec.SIGNAL), binding=True))
            self._forget_calls()
        self._rebuild = Rebuild(verify, self.calls.records, close_ends=not self._bundle.wants_whole)
        self._verify = verify

    def _follow(self, now: float, rebuild: Rebuild) -> None:
        assert self._verify
        if call := rebuild.call_after(self._ran):
            self._write_call(self.calls.add(call, now))
        else:
            self._rebuild = None
            self._verify.reply = rebuild.reply
            self._begin_scoring(self._verify)

    def _begin_scoring(self, verify: Verify) -> None:
        self._verify = verify
        self._effects.append(Write(pb.Event(scoring=codec.SIGNAL), texts=self._texts.add_reply(verify.reply)))

    def _take_call(self, call: Call, asked_at: float, parallel: bool) -> None:
        had_assumed = self.calls.assumed_resend
        original = self.calls.original_of(call, asked_at, parallel=parallel)
        if self.calls.assumed_resend and not had_assumed:
            self._effects.append(Write(pb.Event(assumed_resend=True), binding=True))
        if original is None:
            self._write_call(self.calls.add(call, asked_at))
        elif not original.has_content_of(call):
            self._reply(pb.Reply(output=_KEY_REUSED))
        elif original.output is None:
            reason = f"call {original.number} was sent again after its output was dropped."
            raise EpisodeFailed(Kind.UNCERTAIN_CALL, reason)
        else:
            self.calls.resent(original, call, asked_at)
            output = pb.Output.FromString(original.output)
            self._reply(pb.Reply(step=original.number, output=output), len(original.output))

    def _requeue(self, now: float, cause: Failure) -> None:
        self.replays += 1
        self._effects.append(Write(pb.Event(requeued=codec.encode_failure(cause))))
        self._effects.append(Requeue(self._blame.company))
        self._enter(now, QUEUED)

    def _forget_calls(self) -> None:
        self.calls = self.calls.emptied()
        self._follows_transcript = True

    def _offer(self, tools: Toolset) -> None:
        self._tools = tools
        self._offered = self._offered | tools.names if self._offered else tools.names
        self._check_shown(self.shown)

    def _check_shown(self, shown: Names | None) -> None:
        if not self._bundle.any_tool:
            check_shown(self._offered, shown)

    def _is_at_new_work(self) -> bool:
        if self.state is CALLING:
            return not self.calls.records[self._ran].digest
        return self.state is SCORING or not self._has_been_deployed

    def _acquit(self) -> None:
        if self._blame.got_further():
            self._effects.append(Acquit())

    # Ending

    def _verdict_for(self, close: Close) -> pb.Verdict | None:
        """The mask with which the close ends the episode at once, or None if it waits its turn and has it scored."""
        has_lost_its_caller = self.state is CALLING and self._is_at_new_work() and not self._current
        if close.seed is None or has_lost_its_caller or self.calls.has_missed:
            return codec.masked(close.failure, self._bundle.components)
        if self._has_played() or any(isinstance(each.request, Verify) for each in self._inbox):
            return None
        verdict = codec.masked(_UNPLAYED, self._bundle.components)
        verdict.unplayed.CopyFrom(close.seed)
        return verdict

    def _has_played(self) -> bool:
        may_have_played = self.state is DEPLOYING and self._has_been_deployed  # in the broker's last run
        return bool(self.calls.records or self._verify or may_have_played)

    def _mask(self, now: float, failure: Failure) -> None:
        self._end(now, codec.masked(failure, self._bundle.components))

    def _end(self, now: float, verdict: pb.Verdict, *, closed: bool = False) -> None:
        verdict.version = self._bundle.version_name
        self._write_seed()
        self._effects.append(Write(pb.Event(ended=verdict), binding=True))
        for request in self.requests():
            self._effects.append(Respond(request, reply_after_end(request, verdict), len(verdict.extra)))
        self._effects.append(End(verdict, closed))
        self._current = None
        self._inbox.clear()
        self.state = ENDED

    # Effects

    def _enter(self, now: float, state: PlayState) -> None:
        self.state = state
        self.stopwatch.switch(_PHASES[state], now)

    def _write_seed(self) -> None:
        if self._first:
            self._effects.append(self._first)
            self._first = None

    def _write_call(self, record: Record) -> None:
        entry = pb.Event()
        record.fill(entry.called)
        self._effects.append(Write(entry))

    def _write_answer(self, record: Record, output: pb.Output) -> None:
        entry = pb.Event()
        answered = entry.answered
        answered.step = record.number
        answered.digest = record.digest
        answered.text_hash = record.text_hash
        answered.is_error = output.is_error
        texts = self._texts.add_output(answered, output.text)
        self._effects.append(Write(entry, binding=self.replay, texts=texts))

    def _confirm(self, seed: Request) -> None:
        bundle = self._bundle
        reply = pb.Reply(id=seed.id, done=codec.SIGNAL, whole=bundle.wants_whole, components=bundle.components)
        self._effects.append(Respond(seed, reply))

    def _reply(self, reply: pb.Reply, size: int = 0) -> None:
        assert self._current
        reply.id = self._current.id
        self._effects.append(Respond(self._current, reply, size))
        self._current = None
