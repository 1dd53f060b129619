"""The rule that an unmasked reward is the reward of the calls in the verify's transcript.

1. An unbroken chain of cookies is proof: call n came with cookie n - 1, the verify has the last, and no resend was
   assumed. The transcript is then not read, so a client may have cut it short.
2. Otherwise each *action*, which is a tool with its arguments, must be in the transcript as often as it ran. An entry
   that never reached the episode does not count: the client answered it itself, or stopped before it.
3. If that fails, the episode is rebuilt from the transcript where replay is on, and otherwise masked. A recorded
   rollout, which has no episode, is rebuilt in the same way. Each output must then be the one in the transcript.
4. An episode is scored once. A later verify gets that reward only if it is about the same calls and the same reply.

Calls made in parallel have no order, so order counts only after an assumed resend. Clients rename tools and write
arguments anew, so those are compared loosely. That is safe, since whatever is posted is counted as it runs.
"""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Collection, Sequence

from broker.episodes import (
    GYM_ROUTES,
    TOOL_NAME,
    EpisodeFailed,
    Failure,
    Kind,
    Output,
    WrittenCall,
    hash_of_text,
)
from broker.parsing import exact_json
from broker.play.calls import CallLog, Record
from broker.play.forfeit import forfeited
from broker.play.requests import Call, Close, ListTools, Request, Seed, Verify
from broker.wire import broker_pb2 as pb
from broker.wire import codec

_Action = tuple[str, bytes]
"""A tool, and the digest of its arguments."""

_CLOSE = "close_session"
_ENDED = Output("The episode has ended.", is_error=True, done=True)
_ENDED_HASH = hash_of_text(_ENDED.text)
_NO_CLOSE = Failure(Kind.CLOSED, "the episode was closed before it was verified, and not by a call of the model's.")
_NOT_SHOWN = Failure(
    Kind.STALE_COOKIE, "a call ran that the transcript lacks, as when a trainer is restored. Verify with every call."
)
_USE_KEYS = "If the client retries calls or makes them in parallel, give each an Idempotency-Key."
_RAN_TOO_OFTEN = Failure(Kind.UNCERTAIN_CALL, f"a call ran more often than the transcript has it. {_USE_KEYS}")
_RAN_TOO_SELDOM = Failure(Kind.UNCERTAIN_CALL, f"a call of the transcript did not run in its place. {_USE_KEYS}")
_OTHER_CALLS = Failure(
    Kind.STALE_COOKIE, "the episode was scored after other calls than this verify shows, as when a trainer is restored."
)
_OTHER_REPLY = Failure(
    Kind.STALE_COOKIE, "the episode has been scored for another reply of the model's. Seed again for each new try."
)
# Characters that are quoted of two outputs, before and after the place where they part.
_LEAD = 40
_QUOTED = 80


class TranscriptNeeded(Exception):
    """The verify must come again with its calls. Most never have to."""


# What ran, against the transcript


def disagreement(calls: CallLog, verify: Verify) -> Failure | None:
    """Why the episode as it stands is not the transcript's, if it is not."""
    cookies = [record.call.seen for record in calls.records]
    if _goes_unread(cookies, calls.assumed_resend, verify):
        return None
    return _compare(_played(calls), _written(verify))


def _goes_unread(cookies: list[int | None], assumed_resend: bool, verify: Verify) -> bool:
    chain = [*cookies, verify.seen]
    if assumed_resend:
        return False
    if not cookies or chain == list(range(len(chain))):
        return True
    # With no output at all, as from `broker.client`, only a cookie that has moved could say something else.
    return verify.calls_hash is None and (verify.seen is None or not any(chain))


def _written(verify: Verify) -> Sequence[WrittenCall]:
    if verify.transcript is None and verify.calls_hash is not None:
        raise TranscriptNeeded
    return verify.transcript or ()


def _played(calls: CallLog) -> pb.Played:
    played = pb.Played(assumed_resend=calls.assumed_resend)
    for record in calls.records:
        tool, digest = _action(record.call.tool, record.call.arguments)
        played.runs.add(tool=tool, arguments_digest=digest, text_hash=record.text_hash, seen=record.call.seen)
    return played


def _compare(played: pb.Played, written: Sequence[WrittenCall]) -> Failure | None:
    runs = [((run.tool, run.arguments_digest), run.text_hash) for run in played.runs if run.text_hash != _ENDED_HASH]
    entries = _entries_of({tool for (tool, _), _ in runs}, written)
    if not entries and not any(run.HasField("seen") for run in played.runs):
        return None  # a harness that keeps its MCP calls out of its transcripts

    ran = [action for action, _ in runs]
    counts = Counter(ran)
    shown = [action for action, _ in entries if action in counts]
    if missing := counts - Counter(shown):
        action = next(iter(missing))
        return _RAN_TOO_OFTEN if action in shown else _NOT_SHOWN
    # An entry with an output that its action gave did reach the episode.
    answers = set(runs)
    if Counter(action for action, output in entries if (action, output) in answers) - counts:
        return _RAN_TOO_SELDOM
    # Counts could hide a wrong assumption behind a call that ran twice.
    return _RAN_TOO_SELDOM if played.assumed_resend and shown != ran else None


def _entries_of(tools: Collection[str], written: Sequence[WrittenCall]) -> list[tuple[_Action, int | None]]:
    """The transcript's calls of these tools, each with the hash of its output."""
    entries = []
    for call in written:
        tool = _tool_meant(call.tool, tools)
        if tool in tools and call.output != _ENDED.text:
            entries.append((_action(tool, call.arguments), None if call.output is None else hash_of_text(call.output)))
    return entries


def _tool_meant(name: str, tools: Collection[str]) -> str:
    """Harnesses put a server's name before its tools', as in `mcp__workshop__view`."""
    if name in tools:
        return name
    endings = (tool for tool in tools if name.endswith(tool) and not name[-len(tool) - 1].isalnum())
    return max(endings, key=len, default=name)


def _action(tool: str, arguments: bytes) -> _Action:
    """What any client's parser and writer leave of the arguments. All that are not JSON count as equal."""
    try:
        value = json.loads(arguments.strip() or b"null", parse_int=_number, parse_float=_number, parse_constant=_number)
        text = json.dumps({} if value is None else value, sort_keys=True)
    except (ValueError, RecursionError):
        text = ""
    return tool, hashlib.blake2b(text.encode(), digest_size=16).digest()


def _number(digits: str) -> float | None:
    number = float(digits)
    return (number or 0.0) if math.isfinite(number) else None


# Rebuilding


def can_rebuild_from(verify: Verify) -> bool:
    """A played episode's transcript must have calls, and none that its client may or may not have posted."""
    written = _written(verify)
    return bool(written) and all(call.output is not None and _body_of(call) is not None for call in written)


class Rebuild:
    """The transcript's calls, to be made one by one on a deployment that has had no others."""

    __slots__ = ("_calls", "reply")

    def __init__(self, verify: Verify, had: Sequence[Record], *, close_ends: bool) -> None:
        """The deployment `had` the first of them if the broker has restarted meanwhile.

        `close_ends` is false for a source whose episodes stay open after a close of the model's.
        """
        self.reply = verify.reply
        self._calls: list[WrittenCall] = []
        for call in _written(verify):
            if call.tool == _CLOSE and _was_accepted(call) and close_ends:
                _check_own(call)
                self.reply = "" if self._calls else verify.reply  # as it was scored then
                break
            if posted := _as_posted(call):
                self._calls.append(posted)
        ran = [(record.call.tool, record.call.arguments, record.text_hash) for record in had]
        first = [(call.tool, call.arguments, hash_of_text(call.output or "")) for call in self._calls[: len(had)]]
        if ran != first:
            raise EpisodeFailed(Kind.DIVERGED, "the episode was being rebuilt, and went another way than this verify.")

    def call_after(self, count: int) -> Call | None:
        if count == len(self._calls):
            return None
        call = self._calls[count]
        return Call("", 0, resends=False, tool=call.tool, arguments=call.arguments, seen=None, key=b"")

    def check(self, record: Record, output: str) -> None:
        written = self._calls[record.number - 1].output or ""
        if output != written:
            what = f'call {record.number} ("{record.call.tool}") of the transcript'
            raise EpisodeFailed(Kind.DIVERGED, f"{what} answered differently. {_difference(written, output)}")


def _as_posted(call: WrittenCall) -> WrittenCall | None:
    """None if it never reached an episode."""
    body = _body_of(call)
    if body is None or call.output is None or call.tool in GYM_ROUTES or not TOOL_NAME.fullmatch(call.tool):
        return None
    return call._replace(arguments=body)


def _body_of(call: WrittenCall) -> bytes | None:
    """Gym's agent parses the arguments and writes them again, and posts nothing if it cannot."""
    try:
        parsed = json.loads(call.arguments.decode())
        return b"" if parsed is None else exact_json.dumps(parsed)
    except (ValueError, RecursionError):
        return None


def _was_accepted(close: WrittenCall) -> bool:
    output = close.output or ""
    return output == "{}" or output.startswith('{"resources_session_id":')


def _check_own(close: WrittenCall) -> None:
    if b'"episode_id"' in close.arguments:
        reason = "a call of the transcript closed an episode, and nothing shows whether its own."
        raise EpisodeFailed(Kind.UNCERTAIN_CALL, reason)


def _difference(then: str, now: str) -> str:
    shorter = min(len(then), len(now))
    alike = next((place for place in range(shorter) if then[place] != now[place]), shorter)
    quoted = slice(max(0, alike - _LEAD), alike + _QUOTED)
    return f"It had {then[quoted]!r}, and now has {now[quoted]!r}."


# After the end


def sign(verdict: pb.Verdict, verify: Verify, calls: CallLog) -> None:
    """Notes what the reward is for. A close brings no transcript, so what ran is kept for the verify that does."""
    if verify.is_for_close:
        verdict.played.CopyFrom(_played(calls))
    elif verify.seen is not None:
        verdict.seen = verify.seen
        verdict.calls_hash = verify.calls_hash or 0
        verdict.reply_hash = hash_of_text(verify.reply)


def reply_after_end(request: Request, verdict: pb.Verdict) -> pb.Reply:
    if isinstance(request, Seed | Close):  # a seed is never refused: its verify will say what happened
        return pb.Reply(id=request.id, done=codec.SIGNAL)
    if isinstance(request, Verify):
        try:
            failure = _why_not_for(request, verdict)
        except TranscriptNeeded:
            return pb.Reply(id=request.id, refusal=pb.REFUSAL_NEEDS_TRANSCRIPT)
        if failure:
            version = verdict.version
            verdict = codec.masked(failure, verdict.components)
            verdict.version = version
        return pb.Reply(id=request.id, verdict=forfeited(verdict, request.receipt) if request.receipt else verdict)
    if verdict.HasField("failure") and not verdict.HasField("unplayed"):
        return pb.Reply(id=request.id, failure=verdict.failure)
    if isinstance(request, ListTools):
        return pb.Reply(id=request.id, tools=b"[]")
    # The number moves the cookie past the verdict, which knows nothing of this call.
    step = verdict.seen + 1 if verdict.HasField("seen") else 0
    return pb.Reply(id=request.id, step=step, output=codec.encode_output(_ENDED))


def _why_not_for(verify: Verify, verdict: pb.Verdict) -> Failure | None:
    if verify.seen is None:  # it has no rollout behind it, and only asks how the episode ended
        return None
    if verdict.HasField("played") or verdict.HasField("unplayed"):
        return _why_not_after_close(verify, verdict.played)
    if verdict.HasField("seen") and verdict.seen != verify.seen:
        return _OTHER_CALLS
    if verdict.HasField("calls_hash") and verdict.calls_hash != (verify.calls_hash or 0):
        return _OTHER_CALLS
    if verdict.HasField("reply_hash") and verdict.reply_hash != hash_of_text(verify.reply):
        return _OTHER_REPLY
    return None


def _why_not_after_close(verify: Verify, played: pb.Played) -> Failure | None:
    written = _written(verify)
    if not any(_CLOSE in call.tool for call in written):
        return _NO_CLOSE
    cookies = [run.seen if run.HasField("seen") else None for run in played.runs]
    return None if _goes_unread(cookies, played.assumed_resend, verify) else _compare(played, written)
