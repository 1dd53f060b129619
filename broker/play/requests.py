"""What a client can ask of an episode, and what it is told once the episode has ended.

A request copies what it needs out of its frame, which would pin a whole batch in memory.
"""

from dataclasses import dataclass
from typing import Self

from broker.episodes import Failure, Kind, Output, hash_of_reply
from broker.play.tools import Names, shown_in
from broker.wire import broker_pb2 as pb
from broker.wire import codec

_ENDED = codec.encode_output(Output("The episode has ended.", is_error=True, done=True))
_SCORED_OTHERWISE = Failure(
    Kind.STALE_COOKIE, "the episode was scored after other calls than this cookie shows, as when a trainer is restored."
)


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
    reply: str
    whole: bytes
    """The verify request as JSON, for a source that takes whole rows."""
    shown: Names | None
    seen: int | None
    calls: int | None
    """How many tool calls its transcript holds, or None without a transcript."""

    def sign(self, verdict: pb.Verdict) -> None:
        """Notes what the reward is for, so that a later verify of something else does not get it."""
        if self.seen is not None:
            verdict.seen = self.seen
        if self.calls is not None:
            verdict.reply_hash = hash_of_reply(self.reply)

    @classmethod
    def for_close(cls, close: "Close") -> Self:
        """Scores the episode as it stands, for whichever verify comes later."""
        return cls(close.client, close.id, close.resends, reply="", whole=b"", shown=None, seen=None, calls=None)


@dataclass(eq=False, slots=True)
class Close(Request):
    failure: Failure
    by_model: bool = False
    """It may be the model's doing, so it must not spare the episode its score."""


def read_call(client: str, request_id: int, call: pb.Call) -> Call:
    seen = call.seen if call.HasField("seen") else None
    return Call(client, request_id, call.resends, call.tool, call.arguments, seen, call.key)


def read_verify(client: str, request_id: int, verify: pb.Verify, *, whole: bool) -> Verify:
    return Verify(
        client,
        request_id,
        verify.resends,
        reply=verify.reply,
        whole=verify.request if whole else b"",
        shown=shown_in(verify),
        seen=verify.seen if verify.HasField("seen") else None,
        calls=verify.calls if verify.HasField("calls") else None,
    )


def reply_after_end(request: Request, verdict: pb.Verdict) -> pb.Reply:
    """A reward goes only to a cookie that shows the calls which earned it."""
    if isinstance(request, Seed | Close):  # a seed is never refused: its verify will say what happened
        return pb.Reply(id=request.id, done=codec.SIGNAL)
    if isinstance(request, Verify):
        if verdict.HasField("seen") and request.seen not in (None, verdict.seen):
            verdict = codec.masked(_SCORED_OTHERWISE, verdict.components)
        return pb.Reply(id=request.id, verdict=verdict)
    if verdict.HasField("failure"):
        return pb.Reply(id=request.id, failure=verdict.failure)
    # The number moves the cookie past the verdict, which knows nothing of this call.
    step = verdict.seen + 1 if verdict.HasField("seen") else 0
    return pb.Reply(id=request.id, step=step, output=_ENDED)
