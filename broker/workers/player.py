"""One slot on a worker: a task that deploys an episode, takes its commands in turn, and always tears it down.

The broker repeats its last command after a broken stream, so a command that has run is answered from memory:

- A repeated start is answered with the steps so far, from which the broker learns how far the episode has come.
- A repeat of the last step is answered with that step's output. The tool does not run again.
- Once there is a verdict or a failure, a repeated score is answered with it.
- Any other command that arrives while one is running is dropped. The running one will report.
- A step out of turn, a step after the verdict, or a known number with another call masks the episode: the broker and
  the worker no longer agree on what has run.

Say step 3 runs, and the stream breaks before its output is sent. On the next stream the broker sends step 3 again.
Three steps have been recorded here and the call is the same, so the kept output goes back.

Whatever the source raises or returns, what leaves here is a well-formed report. The first verdict or failure stands.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

from broker.console.text import describe
from broker.episodes import (
    MAX_BODY_BYTES,
    MAX_OUTPUT_BYTES,
    MIB,
    Answer,
    EpisodeFailed,
    Failure,
    Kind,
    Output,
    TaskIndex,
    Tool,
)
from broker.sources import BadArguments, Episode, Source, SourceFull
from broker.sources.python.forked_children import end_if_fork
from broker.wire import broker_pb2 as pb
from broker.wire import codec
from broker.workers.in_place import InPlace
from broker.workers.process.loop import ON_ESCAPE
from broker.workers.validation.results import validate_tools, validate_verdict

log = logging.getLogger(__name__)

Send = Callable[[pb.Report, int], None]


class _Phase(NamedTuple):
    """What a failure is put down to."""

    kind: Kind
    name: str


_DEPLOY = _Phase(Kind.DEPLOY_FAILED, "the deploy")
_CALL = _Phase(Kind.ENVIRONMENT_ERROR, "a tool call")
_SCORING = _Phase(Kind.SCORING_FAILED, "scoring")
_WAITING = _Phase(Kind.ENVIRONMENT_ERROR, "the episode's background work")


class Player:
    def __init__(self, slot: int, source: Source, index: TaskIndex, in_place: InPlace | None, send: Send) -> None:
        self.closing_since: float | None = None
        self._slot = slot
        self._source = source
        self._index = index
        self._in_place = in_place
        self._send = send
        self._episode: Episode | None = None
        self._tools: Sequence[Tool] = ()
        self._names: frozenset[str] = frozenset()
        self._steps: list[bytes] = []
        """Every step that has begun, serialized."""
        self._output: pb.Report | None = None
        """The last step's report, unless that step is still running."""
        self._outcome: pb.Report | None = None
        """The verdict or failure after which nothing more is run."""
        self._next: asyncio.Future[pb.Command | None] | None = None
        """Pending while the player waits for a command. None as its result means close."""
        self._phase = _DEPLOY
        self._task: asyncio.Task[None] | None = None
        """The task of `run`, from its first turn until the teardown."""

    @property
    def is_deployed(self) -> bool:
        return self._episode is not None

    @property
    def is_scored(self) -> bool:
        return self._outcome is not None and self._outcome.HasField("verdict")

    async def run(self, task: pb.Task) -> None:
        """Give this a task of its own. A `GeneratorExit` from a future can be survived only in a task's first frame."""
        ON_ESCAPE.set(self._fail)
        self._task = asyncio.current_task()
        if self.closing_since is None:
            with self._masking(_DEPLOY):
                await self._start(task)
        while self.closing_since is None:
            command = None  # the last one pins its whole batch in memory
            with self._masking(_WAITING):
                self._next = asyncio.get_running_loop().create_future()
                command = await self._next
            if command is None or self._outcome or self.closing_since is not None:
                continue
            if command.HasField("step"):
                with self._masking(_CALL):
                    await self._call(command.step)
            else:
                with self._masking(_SCORING):
                    await self._score(command.score)
        self._task = None
        if self._episode is not None:
            with logging_failure("an episode's close"):
                await self._episode.close()

    def take(self, command: pb.Command, kind: str) -> None:
        """A step, a score, or a start that is repeated."""
        number = command.step.number
        if kind == "start" and self._episode is not None:
            self._report_started()
        elif kind == "step" and number == len(self._steps) and self._output:
            if pb.Step.FromString(self._steps[-1]).call != command.step.call:
                self._conclude(Failure(Kind.UNCERTAIN_CALL, "two different calls were given the same step."))
            else:
                self._send(self._output, self._output.ByteSize())
        elif kind == "step" and self._outcome and self._outcome.HasField("verdict"):
            self._conclude(Failure(Kind.UNCERTAIN_CALL, "a call came after the episode was scored."))
        elif self._outcome:
            self._send(self._outcome, self._outcome.ByteSize())
        elif self._next and not self._next.done():
            if kind == "step" and number != len(self._steps) + 1:
                self._conclude(Failure(Kind.UNCERTAIN_CALL, "the broker and the worker count different steps."))
            else:
                self._next.set_result(command)

    def close(self, now: float) -> None:
        if self.closing_since is None:
            self.closing_since = now
            if self._task and self._phase is not _WAITING:
                self._task.cancel()
            elif self._next and not self._next.done():
                self._next.set_result(None)

    def _masking(self, phase: _Phase) -> Self:
        """Turns whatever the `with` block raises into a failure. `close` may cancel the block."""
        self._phase = phase
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        assert self._task
        end_if_fork(error)
        if error is not None:
            self._fail(error)
        while self._task.uncancel():
            pass
        return True

    def _fail(self, error: BaseException) -> None:
        if self._outcome or self.closing_since is not None:
            return
        if isinstance(error, EpisodeFailed):
            self._conclude(error.failure)
        else:
            log.debug("%s raised", self._phase.name, exc_info=error)
            self._conclude(Failure(self._phase.kind, f"{self._phase.name} raised {describe(error)}"))

    async def _start(self, task: pb.Task) -> None:
        try:
            self._episode = await self._source.start(self._index.find(codec.decode_task(task)))
        except SourceFull:
            self._outcome = pb.Report(slot=self._slot, full=codec.SIGNAL)
            self._send(self._outcome, 0)
        else:
            self._report_started()

    def _report_started(self) -> None:
        steps = map(pb.Step.FromString, self._steps)
        tools = self._read_tools()
        report = pb.Report(slot=self._slot, tools=tools, started=pb.Started(steps=steps))
        self._send(report, len(tools) + sum(map(len, self._steps)))

    def _read_tools(self) -> bytes:
        assert self._episode
        self._tools = self._episode.tools
        encoded, self._names = validate_tools(self._tools)
        return encoded

    async def _call(self, step: pb.Step) -> None:
        assert self._episode
        self._steps.append(step.SerializeToString())
        self._output = None
        tool = step.call.tool
        try:
            if tool in self._names or self._index.catalog.any_tool:
                output = await self._episode.call(tool, step.call.arguments)
            else:
                output = Output.unknown_tool(tool)
        except BadArguments as mistake:
            output = Output(str(mistake), is_error=True)
        tools = b"" if self._episode.tools is self._tools else self._read_tools()
        report = pb.Report(slot=self._slot, step=len(self._steps), tools=tools, output=codec.encode_output(output))
        size = report.ByteSize()
        if size > MAX_OUTPUT_BYTES:
            raise EpisodeFailed(Kind.TOO_LARGE, f'the output of "{tool}" is over {MAX_OUTPUT_BYTES // MIB} MiB.')
        if not self._outcome:
            self._output = report
            self._send(report, size)

    async def _score(self, verify: pb.Verify) -> None:
        assert self._episode
        verdict = await self._episode.score(Answer(verify.reply, verify.request))
        if self._in_place:
            await self._in_place.refuse_if_edited()
        verdict = validate_verdict(verdict, must_add_up=not self._index.catalog.whole_rows)
        report = pb.Report(slot=self._slot, verdict=codec.encode_verdict(verdict))
        size = report.ByteSize()
        if size > MAX_BODY_BYTES:
            raise EpisodeFailed(Kind.TOO_LARGE, f"the verdict is over {MAX_BODY_BYTES // MIB} MiB.")
        if not self._outcome:
            self._outcome = report
            self._send(report, size)

    def _conclude(self, failure: Failure) -> None:
        self._outcome = pb.Report(slot=self._slot, failure=codec.encode_failure(failure))
        self._send(self._outcome, 0)


@contextlib.contextmanager
def logging_failure(what: str) -> Iterator[None]:
    """For a teardown, whose failure changes no reward."""
    try:
        yield
    except BaseException as error:
        end_if_fork(error)
        log.error("%s raised %s", what, describe(error))
        log.debug("%s raised", what, exc_info=True)
    end_if_fork(None)
