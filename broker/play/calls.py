"""One episode's calls, and the rule that a call's effect happens at most once.

A request is an earlier call, not a new one, when:

1. it has that call's client and request id, so the stream broke and the client asked again;
2. it has that call's idempotency key; or
3. it has that call's tool, arguments and cookie, so the HTTP caller never saw the reply that would have moved the
   cookie on.

For the third, take a model that calls `increment` three times, while the second reply is lost:

    increment, cookie 0    runs as call 1      the reply sets cookie 1
    increment, cookie 1    runs as call 2      the reply would set cookie 2, and is lost
    increment, cookie 1    is call 2 again     its kept output is sent, with cookie 2
    increment, cookie 2    runs as call 3

Had the *first* reply been lost, the second request would have cookie 0. So would a real second call from a caller that
keeps only the seed's cookie. Until a caller has returned a moved cookie we therefore go by whether the reply was
delivered. Where that is not known either we assume, and mask the episode if later cookies show that we assumed wrongly.
Two identical calls that are made in parallel look like that too, so the episode is scored if its transcript holds both.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Protocol

from broker.episodes import MAX_BODY_BYTES, MIB, EpisodeFailed, Kind
from broker.play.cookies import Cookies
from broker.play.requests import Call, Verify, read_call
from broker.wire import broker_pb2 as pb
from broker.wire import codec

MAX_CALLS = 10_000
_MAX_MISSED = 64
_KEPT_OUTPUT_BYTES = 64 * 1024


class ConnectedClient(Protocol):
    """A client whose stream is up."""

    @property
    def since(self) -> float: ...


class Delivery(Enum):
    """Of a call's reply to its HTTP caller."""

    PRESUMED = auto()
    DOUBTED = auto()
    FAILED = auto()


@dataclass(slots=True)
class Record:
    """A call that has its place in the episode."""

    number: int
    call: Call
    """The request that asked for it last."""
    asked_at: float
    delivery: Delivery = Delivery.PRESUMED
    digest: bytes = b""
    """Of the output that the model was given, once there is one."""
    output: bytes | None = None
    """Kept for resends, until later outputs push it out."""

    def fill(self, step: pb.Step) -> None:
        call = self.call
        step.number = self.number
        step.client = call.client
        step.request = call.id
        codec.fill_call(step.call, call.tool, call.arguments, call.seen, call.key)

    def has_content_of(self, other: Call) -> bool:
        return self.call.tool == other.tool and self.call.arguments == other.arguments


class CallLog:
    __slots__ = (
        "_answered_at",
        "_argument_bytes",
        "_clients",
        "_cookies",
        "_kept_bytes",
        "_kept_from",
        "_missed",
        "assumed",
        "records",
    )

    def __init__(self, clients: Mapping[str, ConnectedClient], now: float) -> None:
        self.records: list[Record] = []
        self.assumed: tuple[bool, ...] = ()
        """What was assumed without proof: True for "a resend", and False for "a second call", each at most once."""
        self._clients = clients
        self._cookies = Cookies()
        self._answered_at = now
        self._missed: tuple[int, ...] = ()
        """Hashes of the calls that their caller gave up on, and has not made again."""
        self._argument_bytes = 0
        self._kept_bytes = 0
        self._kept_from = 0
        """How many of the first outputs have been dropped."""

    @property
    def has_missed(self) -> bool:
        return bool(self._missed)

    @property
    def needs_transcript(self) -> bool:
        """To show that the calls which ran are the model's."""
        return False in self.assumed or self._cookies.is_in_doubt

    # New calls and their outputs

    def add(self, call: Call, asked_at: float, *, parallel: bool) -> Record:
        """`parallel` says that the call came while another request was waiting."""
        self._cookies.add_call(call.seen, parallel=parallel, quiet_for=asked_at - self._answered_at)
        self._cookies.check()
        self._argument_bytes += len(call.arguments)
        if len(self.records) >= MAX_CALLS or self._argument_bytes > MAX_BODY_BYTES:
            limits = f"{MAX_CALLS} calls or {MAX_BODY_BYTES // MIB} MiB of arguments"
            raise EpisodeFailed(Kind.TOO_LARGE, f"the episode has over {limits}.")
        return self._append(call, asked_at, Delivery.PRESUMED)

    def restore(self, step: pb.Step, now: float) -> Record:
        """A call of the broker's last run. Whether its reply was delivered went with that run."""
        call = read_call(step.client, step.request, step.call)
        self._cookies.restore_call(call.seen)
        self._argument_bytes += len(call.arguments)
        return self._append(call, now, Delivery.DOUBTED)

    def restore_digest(self, answered: pb.Answered) -> None:
        self.records[answered.step - 1].digest = answered.digest

    def answer(self, record: Record, output: bytes, now: float) -> bool:
        """Returns whether the output is the call's first. Any other, from a replay, must be the same."""
        digest = hashlib.blake2b(output, digest_size=16).digest()
        if record.digest and record.digest != digest:
            what = f'call {record.number} ("{record.call.tool}")'
            raise EpisodeFailed(Kind.DIVERGED, f"on replay, {what} answered differently from what the model saw.")
        is_first = not record.digest
        record.digest = digest
        self._answered_at = now
        if record.output is None and record.number > self._kept_from:
            self._keep(record, output)
        return is_first

    # Resends

    def original_of(self, call: Call, *, parallel: bool) -> Record | None:
        """The earlier call that this request repeats, if any."""
        self._see(call.seen)
        if self._missed:
            made_again = codec.call_hash(call.tool, call.arguments)
            self._missed = tuple(missed for missed in self._missed if missed != made_again)
        unseen = self.records if call.key else self.records[call.seen or 0 :]
        for record in reversed(unseen):
            same_request = record.call.id == call.id and record.call.client == call.client
            if same_request or (call.key and record.call.key == call.key):
                return record
        if not unseen or call.key or call.seen is None or (parallel and not call.resends):
            return None
        if self._cookies.moves:
            same = (record for record in reversed(unseen) if record.call.seen == call.seen)
            original = next((record for record in same if record.has_content_of(call)), None)
            if original and parallel and _has_kept_its_caller(original, call.client):
                self.assume(resend=False)
                return None
            return original
        last = unseen[-1]
        if last.call.seen is None or not last.has_content_of(call):
            return None
        return last if self._is_undelivered(last, call) else None

    def resent(self, record: Record, call: Call, asked_at: float) -> None:
        """The call's kept output is on its way to this request."""
        record.call = replace(record.call, client=call.client, id=call.id)
        record.asked_at = asked_at
        record.delivery = Delivery.PRESUMED
        self._answered_at = max(self._answered_at, asked_at)

    def abandoned(self, client: str, abandon: pb.Abandon) -> None:
        if abandon.HasField("missed_call") and len(self._missed) < _MAX_MISSED:
            self._missed += (abandon.missed_call,)
        for record in reversed(self.records):
            if record.call.id == abandon.request and record.call.client == client:
                record.delivery = Delivery.DOUBTED if abandon.unsure else Delivery.FAILED
                return

    def assume(self, resend: bool) -> None:
        if resend not in self.assumed:
            self.assumed += (resend,)

    def check_before_scoring(self, verify: Verify) -> None:
        """Raises `EpisodeFailed` unless the calls that ran are the calls that the model made."""
        self._see(verify.seen)
        if self._missed:
            raise EpisodeFailed(Kind.CALL_TIMEOUT, "the trainer gave up waiting for a call. Raise its request timeout.")
        if True in self.assumed and not self._cookies.moves:
            reason = "a connection dropped, and a resend cannot be told from a second call. Send an Idempotency-Key."
            raise EpisodeFailed(Kind.UNCERTAIN_CALL, reason)
        if False in self.assumed and self._cookies.moves and (verify.calls or 0) < len(self.records):
            raise EpisodeFailed(Kind.UNCERTAIN_CALL, "a call's reply was lost, and its resend ran again.")
        self._cookies.check_transcript(verify.seen, verify.calls)

    def _append(self, call: Call, asked_at: float, delivery: Delivery) -> Record:
        record = Record(len(self.records) + 1, call, asked_at, delivery)
        self.records.append(record)
        return record

    def _keep(self, record: Record, output: bytes) -> None:
        record.output = output
        self._kept_bytes += len(output)
        while self._kept_bytes > _KEPT_OUTPUT_BYTES and self._kept_from < record.number - 1:
            oldest = self.records[self._kept_from]
            self._kept_bytes -= len(oldest.output or b"")
            oldest.output = None
            self._kept_from += 1

    def _is_undelivered(self, last: Record, call: Call) -> bool:
        """Whether the last call's reply missed its caller, which now asks the same again. It may have to assume."""
        if last.delivery is Delivery.FAILED:
            return True
        in_doubt = last.delivery is Delivery.DOUBTED or self._has_lost_its_facade(last, call.client)
        is_resend = call.resends and in_doubt
        self.assume(is_resend)
        return is_resend

    def _has_lost_its_facade(self, record: Record, asking: str) -> bool:
        if record.call.client not in self._clients:
            return True
        # A client that is newer than the call may have replaced one whose end has not reached us yet.
        other = self._clients.get(asking) if asking != record.call.client else None
        return other is not None and other.since > record.asked_at

    def _see(self, seen: int | None) -> None:
        """Checks a request's cookie against what has run."""
        if not seen:
            return
        self._cookies.see(seen)
        if seen > len(self.records):
            raise EpisodeFailed(Kind.LOST, f"the caller has seen {seen} calls, and the broker {len(self.records)}.")


def _has_kept_its_caller(record: Record, asking: str) -> bool:
    """A facade tells of a dropped connection before it passes on the resend."""
    return record.delivery is Delivery.PRESUMED and record.call.client == asking
