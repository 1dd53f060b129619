"""One episode's calls, and which requests are resends of them. A resend gets the kept output, and does not run.

A request is an earlier call, not a new one, when:

1. it has that call's client and request id, so the stream broke and the client asked again;
2. it has that call's idempotency key; or
3. it has that call's tool, arguments and cookie, and that call's caller went away before the reply.

Gym's client sends no key, and may also lose a reply that has left. But it calls one at a time and returns each cookie:

    increment, cookie 0    runs as call 1      the reply sets cookie 1
    increment, cookie 1    runs as call 2      the reply would set cookie 2, and is lost
    increment, cookie 1    is call 2 again     its kept output is sent, with cookie 2

So its repeat is *assumed* to be a resend, unless it comes sooner than Gym resends. Cookie 0 also comes from callers
that keep the seed's, so there the reply must be in doubt as well.

No reward rests on any of this: `reconcile.py` holds what ran against the transcript.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Protocol

from broker.episodes import GYM_RESEND_PAUSE, MAX_BODY_BYTES, MIB, EpisodeFailed, Kind, hash_of_text
from broker.play.requests import Call, read_call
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
    text_hash: int = 0
    """Of that output's text alone, which is what a transcript shows of it."""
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
    __slots__ = ("_argument_bytes", "_clients", "_kept_bytes", "_kept_from", "_missed", "assumed_resend", "records")

    def __init__(self, clients: Mapping[str, ConnectedClient]) -> None:
        self.records: list[Record] = []
        self.assumed_resend = False
        """A request got a kept output, though it may have been a call of its own."""
        self._clients = clients
        self._missed: tuple[int, ...] = ()
        """Hashes of the calls that their caller gave up on, and has not made again."""
        self._argument_bytes = 0
        self._kept_bytes = 0
        self._kept_from = 0
        """How many of the first outputs have been dropped."""

    @property
    def has_missed(self) -> bool:
        return bool(self._missed)

    def emptied(self) -> "CallLog":
        return CallLog(self._clients)

    # New calls and their outputs

    def add(self, call: Call, asked_at: float) -> Record:
        self._argument_bytes += len(call.arguments)
        if len(self.records) >= MAX_CALLS or self._argument_bytes > MAX_BODY_BYTES:
            limits = f"{MAX_CALLS} calls or {MAX_BODY_BYTES // MIB} MiB of arguments"
            raise EpisodeFailed(Kind.TOO_LARGE, f"the episode has over {limits}.")
        return self._append(call, asked_at, Delivery.PRESUMED)

    def restore(self, step: pb.Step, now: float) -> Record:
        """A call of the broker's last run. Whether its reply was delivered went with that run."""
        call = read_call(step.client, step.request, step.call)
        self._argument_bytes += len(call.arguments)
        return self._append(call, now, Delivery.DOUBTED)

    def restore_answer(self, answered: pb.Answered) -> None:
        record = self.records[answered.step - 1]
        record.digest = answered.digest
        record.text_hash = answered.text_hash

    def answer(self, record: Record, output: bytes, text: str) -> bool:
        """Returns whether the output is the call's first. Any other, from a replay, must be the same."""
        digest = hashlib.blake2b(output, digest_size=16).digest()
        if record.digest and record.digest != digest:
            what = f'call {record.number} ("{record.call.tool}")'
            raise EpisodeFailed(Kind.DIVERGED, f"on replay, {what} answered differently from what the model saw.")
        is_first = not record.digest
        record.digest = digest
        record.text_hash = hash_of_text(text)
        if record.output is None and record.number > self._kept_from:
            self._keep(record, output)
        return is_first

    # Resends

    def original_of(self, call: Call, asked_at: float, *, parallel: bool) -> Record | None:
        """The earlier call that this request repeats, if any. `parallel` says that it came while another waited."""
        self._check_cookie(call.seen)
        if self._missed:
            made_again = codec.call_hash(call.tool, call.arguments)
            self._missed = tuple(missed for missed in self._missed if missed != made_again)
        unseen = self.records if call.key else self.records[call.seen or 0 :]
        for record in reversed(unseen):
            if record.call.id == call.id and record.call.client == call.client:
                return record
            if call.key and record.call.key == call.key:
                self.assumed_resend |= (call.seen or 0) >= record.number  # its caller may have given two calls one key
                return record
        if call.key or call.seen is None:
            return None
        # Cookie 0 does not say how far back its caller is, so only the last call is in question.
        for record in reversed(unseen if call.seen else unseen[-1:]):
            if record.call.seen == call.seen and record.has_content_of(call):
                return record if self._is_resent(record, call, asked_at, parallel) else None
        return None

    def resent(self, record: Record, call: Call, asked_at: float) -> None:
        """The call's kept output is on its way to this request."""
        record.call = replace(record.call, client=call.client, id=call.id)
        record.asked_at = asked_at
        record.delivery = Delivery.PRESUMED

    def abandoned(self, client: str, abandon: pb.Abandon) -> None:
        if abandon.HasField("missed_call") and len(self._missed) < _MAX_MISSED:
            self._missed += (abandon.missed_call,)
        for record in reversed(self.records):
            is_its_request = record.call.id == abandon.request and record.call.client == client
            if is_its_request and record.delivery is Delivery.PRESUMED:
                record.delivery = Delivery.DOUBTED if abandon.unsure else Delivery.FAILED
                return

    def check_complete(self, seen: int | None) -> None:
        """Raises `EpisodeFailed` if a call of the model's has been lost, or its answer has."""
        self._check_cookie(seen)
        if self._missed:
            raise EpisodeFailed(Kind.CALL_TIMEOUT, "the trainer gave up waiting for a call. Raise its request timeout.")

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

    def _is_resent(self, record: Record, call: Call, asked_at: float, parallel: bool) -> bool:
        """Of a request with the record's tool, arguments and cookie."""
        if record.delivery is Delivery.FAILED:
            return True
        if not call.resends:
            return False
        # A facade tells of a dropped connection before it passes on the resend.
        overlaps = parallel and record.call.client == call.client
        is_twin = overlaps or asked_at - record.asked_at < GYM_RESEND_PAUSE / 2
        is_resend = self._is_in_doubt(record, call.client) or (bool(call.seen) and not is_twin)
        self.assumed_resend |= is_resend
        return is_resend

    def _is_in_doubt(self, record: Record, asking: str) -> bool:
        if record.delivery is Delivery.DOUBTED or record.call.client not in self._clients:
            return True
        # A client that is newer than the call may have replaced one whose end has not reached us yet.
        other = self._clients.get(asking) if asking != record.call.client else None
        return other is not None and other.since > record.asked_at

    def _check_cookie(self, seen: int | None) -> None:
        if seen and seen > len(self.records):
            raise EpisodeFailed(Kind.LOST, f"the caller has seen {seen} calls, and the broker {len(self.records)}.")
