"""What a client can ask of an episode.

A request copies what it needs out of its frame, which would pin a whole batch in memory.
"""

from dataclasses import dataclass
from typing import Self

from broker.episodes import Failure, Receipt, WrittenCall
from broker.play.tools import Names, shown_in
from broker.wire import broker_pb2 as pb
from broker.wire import codec


@dataclass(eq=False, slots=True)
class Request:
    client: str
    id: int
    resends: bool
    """Its HTTP caller sends a request again when the connection drops."""


@dataclass(eq=False, slots=True)
class Seed(Request):
    pass


@dataclass(eq=False, slots=True)
class ListTools(Request):
    pass


@dataclass(eq=False, slots=True)
class Call(Request):
    tool: str
    arguments: bytes
    seen: int | None
    """The number of the last call whose reply its cookie shows, or None without a cookie."""
    key: bytes


@dataclass(eq=False, slots=True)
class Verify(Request):
    reply: str = ""
    whole: bytes = b""
    """The verify request as JSON, for a source that takes whole rows."""
    shown: Names | None = None
    seen: int | None = None
    calls_hash: int | None = None
    """Of the calls in its transcript, or None without a transcript."""
    transcript: list[WrittenCall] | None = None
    """Those calls, if it has brought them."""
    receipt: Receipt | None = None
    """Set if the model has posted a verify of its own."""
    is_for_close: bool = False

    @classmethod
    def for_close(cls, close: "Close") -> Self:
        """Scores the episode as it stands, for whichever verify comes later."""
        return cls(close.client, close.id, close.resends, is_for_close=True)


@dataclass(eq=False, slots=True)
class Close(Request):
    failure: Failure
    seed: pb.Seed | None = None
    """The episode's, if the close may be the model's doing. It must then not spare the rollout its score."""


def read_call(client: str, request_id: int, call: pb.Call) -> Call:
    seen = call.seen if call.HasField("seen") else None
    return Call(client, request_id, call.resends, call.tool, call.arguments, seen, call.key)


def read_verify(client: str, request_id: int, verify: pb.Verify, *, whole: bool) -> Verify:
    receipt = Receipt(verify.receipt.episode, verify.receipt.is_verdict) if verify.HasField("receipt") else None
    if receipt and receipt.is_verdict:  # the episode was scored then, so this only asks how it ended
        return Verify(client, request_id, resends=False, receipt=receipt)
    return Verify(
        client,
        request_id,
        verify.resends,
        reply=verify.reply,
        whole=verify.request if whole else b"",
        shown=shown_in(verify),
        seen=verify.seen if verify.HasField("seen") else None,
        calls_hash=verify.calls_hash if verify.HasField("calls_hash") else None,
        transcript=codec.decode_transcript(verify.transcript) if verify.HasField("transcript") else None,
        receipt=receipt,
    )
