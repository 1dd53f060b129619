"""One episode's calls, and the rule that a call's effect happens at most once.

A request is an earlier call, not a new one, when:

1. it has that call's client and request id, so the stream broke and the client asked again;
2. it has that call's idempotency key; or
3. it has that call's tool, arguments and cookie, so the HTTP caller never saw the reply that would have moved the
   cookie on. That proves nothing until the caller has been seen to return a moved cookie, since some keep only the
   seed's. Until then we go by whether the reply was delivered. Where that is not known either we assume, and mask the
   episode if the caller's later cookies show that we assumed wrongly.
"""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from broker.episodes import MAX_BODY_BYTES, MIB, EpisodeFailed, Kind
from broker.wire import broker_pb2 as pb
from broker.wire import codec

MAX_CALLS = 10_000
_MAX_MISSED = 64
_KEPT_OUTPUT_BYTES = 64 * 1024


class Connected(Protocol):
    @property
    def since(self) -> float: ...


class Delivery(Enum):
    PRESUMED = auto()
    DOUBTED = auto()
    FAILED = auto()


@dataclass(slots=True)
class Record:
    number: int
    client: str
    request: int
    tool: str
    arguments: bytes
    seen: int | None
    key: bytes
    delivery: Delivery = Delivery.PRESUMED
    at: float = field(default_factory=time.monotonic)
    digest: bytes = b""
    """Of the output that the model was given, once there is one."""
    output: bytes | None = None

    def step(self) -> pb.Step:
        call = pb.Call(tool=self.tool, arguments=self.arguments, seen=self.seen, key=self.key)
        return pb.Step(number=self.number, client=self.client, request=self.request, call=call)

    def has_content_of(self, other: "Record") -> bool:
        return self.tool == other.tool and self.arguments == other.arguments


def record_of(call: pb.Call, client: str, request: int) -> Record:
    return Record(0, client, request, call.tool, call.arguments, seen_in(call), call.key)


def recovered(step: pb.Step) -> Record:
    """A call of the last run's. Whether its reply was delivered went with that run."""
    record = record_of(step.call, step.client, step.request)
    record.delivery = Delivery.DOUBTED
    return record


def seen_in(message: pb.Call | pb.Verify) -> int | None:
    return message.seen if message.HasField("seen") else None


class CallLog:
    __slots__ = ("_argument_bytes", "_kept_bytes", "_kept_from", "_missed", "_moves_cookie", "assumed", "records")

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.assumed: tuple[bool, ...] = ()
        """True for "a resend", and False for "a second call", each at most once."""
        self._moves_cookie = False
        self._missed: tuple[int, ...] = ()
        self._argument_bytes = self._kept_bytes = self._kept_from = 0

    def add(self, record: Record) -> None:
        self._argument_bytes += len(record.arguments)
        if len(self.records) >= MAX_CALLS or self._argument_bytes > MAX_BODY_BYTES:
            limits = f"{MAX_CALLS} calls or {MAX_BODY_BYTES // MIB} MiB of arguments"
            raise EpisodeFailed(Kind.TOO_LARGE, f"the episode has over {limits}.")
        self._moves_cookie |= bool(record.seen)
        self.records.append(record)
        record.number = len(self.records)

    def answer(self, record: Record, output: bytes) -> bool:
        """Keeps an output for resends. Returns whether it is the first; any other must be the same."""
        digest = hashlib.blake2b(output, digest_size=16).digest()
        if record.digest and record.digest != digest:
            reason = f'on replay, call {record.number} ("{record.tool}") answered differently from what the model saw.'
            raise EpisodeFailed(Kind.DIVERGED, reason)
        first, record.digest = not record.digest, digest
        if record.output is None and record.number > self._kept_from:
            record.output = output
            self._kept_bytes += len(output)
            while self._kept_bytes > _KEPT_OUTPUT_BYTES and self._kept_from < record.number - 1:
                oldest = self.records[self._kept_from]
                self._kept_bytes -= len(oldest.output or b"")
                oldest.output = None
                self._kept_from += 1
        return first

    def abandoned(self, client: str, abandon: pb.Abandon) -> None:
        if abandon.HasField("missed_call") and len(self._missed) < _MAX_MISSED:
            self._missed += (abandon.missed_call,)
        for record in reversed(self.records):
            if record.request == abandon.request and record.client == client:
                record.delivery = Delivery.DOUBTED if abandon.unsure else Delivery.FAILED
                return

    def original_of(
        self, new: Record, *, resends: bool, parallel: bool, clients: Mapping[str, Connected]
    ) -> Record | None:
        """The call that `new` repeats, if any. `parallel` says that it came while another caller was waiting."""
        self.see(new.seen)
        if self._missed:
            self._missed = tuple(call for call in self._missed if call != codec.call_hash(new.tool, new.arguments))
        since = self.records[0 if new.key else new.seen or 0 :]
        for record in reversed(since):
            if (record.request == new.request and record.client == new.client) or (new.key and record.key == new.key):
                return record
        if not since or new.key or new.seen is None or (parallel and not resends):
            return None
        if self._moves_cookie:
            return next((r for r in reversed(since) if r.seen == new.seen and r.has_content_of(new)), None)
        last = since[-1]
        if last.seen is None or not last.has_content_of(new):
            return None
        if last.delivery is Delivery.FAILED:
            return last
        # A client that is newer than the call may have replaced one whose end has not reached us yet.
        other = clients.get(new.client) if new.client != last.client else None
        replaced = last.client not in clients or (other is not None and other.since > last.at)
        resend = resends and (last.delivery is Delivery.DOUBTED or replaced)
        self.assume(resend)
        return last if resend else None

    def assume(self, resend: bool) -> None:
        if resend not in self.assumed:
            self.assumed += (resend,)

    def see(self, seen: int | None, *, last: bool = False) -> None:
        """Checks a request's cookie against what has run and what was assumed."""
        if seen:
            self._moves_cookie = True
            if seen > len(self.records):
                raise EpisodeFailed(Kind.LOST, f"the caller has seen {seen} calls, and the broker {len(self.records)}.")
            if False in self.assumed:
                raise EpisodeFailed(Kind.UNCERTAIN_CALL, "the first call's reply was lost, and its resend ran again.")
        if last and self._missed:
            raise EpisodeFailed(Kind.CALL_TIMEOUT, "the trainer gave up waiting for a call. Raise its request timeout.")
        if last and True in self.assumed and not self._moves_cookie:
            reason = "a connection dropped, and a resend cannot be told from a second call. Send an Idempotency-Key."
            raise EpisodeFailed(Kind.UNCERTAIN_CALL, reason)
