"""One episode, as a client plays it. The object holds only the id, so any process can make one for any episode."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from broker.client.link import Link
from broker.episodes import (
    CLOSED,
    MAX_ARGUMENT_BYTES,
    MAX_BODY_BYTES,
    MIB,
    TOOL_NAME,
    Attempt,
    EpisodeFailed,
    Failure,
    Kind,
    Output,
    Receipt,
    Task,
    Tool,
    Verdict,
    WrittenCall,
)
from broker.rows.row import Row
from broker.wire import broker_pb2 as pb
from broker.wire import codec


class TooManyHeld(Exception):
    """The request would wait for a slot, and `max_held` already do. Nothing has happened."""


class Step(NamedTuple):
    output: Output
    number: int
    """The call's place in the episode, from 1, or 0 if it never reached the episode."""
    request: int


class Transcript(NamedTuple):
    calls_hash: int
    read_calls: Callable[[], Sequence[WrittenCall]]
    """Called only if the broker asks for them."""


@dataclass(slots=True)
class Habits:
    """What a client has learned of the broker's sources."""

    whole_rows: bool | None = None
    """None until a seed has been answered."""


class Episode:
    __slots__ = ("_habits", "_link", "id")

    def __init__(self, link: Link, habits: Habits, episode_id: str) -> None:
        self.id = episode_id
        self._link = link
        self._habits = habits

    async def call(self, tool: str, arguments: Mapping[str, Any] | bytes = b"{}") -> Output:
        """Runs a tool, once the episode is deployed. Raises `EpisodeFailed` if the episode is masked."""
        encoded = arguments if isinstance(arguments, bytes) else orjson.dumps(arguments)
        step = await self.step(tool, encoded)
        return step.output

    async def tools(self) -> list[Tool]:
        """The tools on offer now, once the episode is deployed. Raises `EpisodeFailed` if it is masked."""
        reply = await self._ask(pb.Request(episode=self.id, list_tools=codec.SIGNAL))
        return codec.decode_tools(reply.tools)

    async def verify(
        self,
        reply: str = "",
        *,
        request: bytes = b"",
        shown: Iterable[str] | None = None,
        seen: int | None = None,
        transcript: Transcript | None = None,
        receipt: Receipt | None = None,
        resends: bool = False,
    ) -> Verdict:
        """Scores the episode and frees its slot. A failure is a masked verdict, not an exception.

        `reply` is the model's last reply. `request` is the verify request, which only a Gym server is sent.
        """
        verify = pb.Verify(reply=codec.valid(reply), shown=codec.encode_names(shown), seen=seen, resends=resends)
        if transcript:
            verify.calls_hash = transcript.calls_hash
        if receipt:
            verify.receipt.CopyFrom(pb.Receipt(**receipt._asdict()))
        return await self._verify(pb.Request(episode=self.id, verify=verify), b"", request, transcript)

    async def close(self, *, by_model: bool = False) -> None:
        """Ends the episode unscored, unless it has ended. Raises `EpisodeFailed` if the broker cannot be reached.

        `by_model` is for a relay that cannot tell who sent the close. The episode is then still scored.
        """
        await self._ask(pb.Request(episode=self.id, close=codec.encode_failure(CLOSED), by_model=by_model))

    # What follows is for relays of HTTP, such as the facade.

    def give_up(self, failure: Failure = CLOSED, *, by_model: bool = False) -> None:
        """Ends the episode with this failure, unless it has ended, without waiting."""
        self._link.tell(pb.Request(episode=self.id, close=codec.encode_failure(failure), by_model=by_model))

    async def seed(
        self,
        bundle: str,
        job: str,
        task: Task,
        *,
        shown: Iterable[str] | None = None,
        keyed: bool = False,
        resends: bool = False,
        attempt: Attempt | None = None,
        probe: bool = False,
    ) -> Sequence[str]:
        """Returns the names of the bundle's reward components, as far as the broker knows them.

        If it fails, so will the episode's calls and its verify.
        """
        seed = pb.Seed(
            bundle=bundle,
            job=job,
            task=codec.encode_reference(task, whole=False),
            shown=codec.encode_names(shown),
            keyed=keyed,
            resends=resends,
            attempt=codec.encode_attempt(attempt),
            probe=probe,
        )
        try:
            reply = await self._ask_whole(pb.Request(episode=self.id, seed=seed), task.row, b"")
        except EpisodeFailed as failed:
            self.give_up(failed.failure)
            raise
        except asyncio.CancelledError:
            if not keyed:  # nobody will ever learn its id
                self.give_up()
            raise
        self._habits.whole_rows = reply.whole
        return tuple(reply.components)

    async def verify_without_seed(
        self,
        bundle: str,
        job: str,
        row: Row,
        reply: str,
        *,
        request: bytes,
        calls: Sequence[WrittenCall],
        has_stray_output: bool,
    ) -> Verdict:
        """A whole episode in one request. It is never hung up on, which would cost it its place in the queue."""
        seed = pb.Seed(
            bundle=bundle,
            job=job,
            task=codec.encode_reference(row.task, whole=False),
            shown=codec.encode_names(row.tool_names),
            attempt=codec.encode_attempt(row.attempt),
            implied=True,
        )
        verify = pb.Verify(seed=seed, reply=codec.valid(reply), transcript=codec.encode_transcript(calls))
        verify.transcript.has_stray_output = has_stray_output
        try:
            return await self._verify(pb.Request(episode=self.id, verify=verify), row.raw, request, None)
        except asyncio.CancelledError:
            self.give_up()
            raise

    async def step(
        self, tool: str, arguments: bytes, *, seen: int | None = None, resends: bool = False, key: bytes = b""
    ) -> Step:
        """`call`, with what the broker needs to tell an HTTP resend from a second call."""
        if not TOOL_NAME.fullmatch(tool):
            return Step(Output.unknown_tool(tool), 0, 0)
        if len(arguments) > MAX_ARGUMENT_BYTES:
            return Step(Output.arguments_too_large(), 0, 0)
        frame = pb.Request(episode=self.id)
        codec.fill_call(frame.call, tool, arguments, seen, key)
        frame.call.resends = resends
        reply = await self._ask(frame, len(arguments))
        return Step(codec.decode_output(reply.output), reply.step, reply.id)

    def doubt(self, request: int) -> None:
        """Tells the broker that the reply to a step's request may not have reached the caller."""
        self._link.abandon(self.id, pb.Abandon(request=request, unsure=True))

    async def _verify(self, frame: pb.Request, row: bytes, request: bytes, transcript: Transcript | None) -> Verdict:
        try:
            answer = await self._ask_whole(frame, row, request)
            if transcript and answer.refusal == pb.REFUSAL_NEEDS_TRANSCRIPT:
                frame.verify.transcript.CopyFrom(codec.encode_transcript(transcript.read_calls()))
                answer = await self._ask_whole(frame, row, request)
        except EpisodeFailed as failed:
            self.give_up(failed.failure)
            return Verdict(failure=failed.failure)
        return codec.decode_verdict(answer.verdict)

    async def _ask_whole(self, frame: pb.Request, row: bytes, request: bytes) -> pb.Reply:
        """Sends a seed's row and a verify's request only to a broker that has asked for them."""
        while True:
            frame.whole = bool(self._habits.whole_rows)
            if frame.whole and row:
                seed = frame.seed if frame.HasField("seed") else frame.verify.seed
                seed.task.row = row
            if frame.whole and request:
                frame.verify.request = request
            size = frame.ByteSize()
            if size > MAX_BODY_BYTES + MIB:
                what = "row" if frame.HasField("seed") else "request"
                raise EpisodeFailed(Kind.TOO_LARGE, f"the {what} is over {MAX_BODY_BYTES // MIB} MiB.")
            reply = await self._ask(frame, size)
            if reply.refusal != pb.REFUSAL_NEEDS_WHOLE:
                return reply
            self._habits.whole_rows = True

    async def _ask(self, frame: pb.Request, size: int = 0) -> pb.Reply:
        try:
            reply = await self._link.ask(frame, size)
        except asyncio.CancelledError:
            call = frame.call
            missed = codec.call_hash(call.tool, call.arguments) if call.tool and not call.resends else None
            self._link.abandon(self.id, pb.Abandon(request=frame.id, missed_call=missed))
            raise
        if reply.HasField("failure"):
            raise EpisodeFailed(reply.failure.kind, reply.failure.reason)
        if reply.refusal == pb.REFUSAL_TOO_MANY_HELD:
            raise TooManyHeld
        return reply
