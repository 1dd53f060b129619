"""The words of `broker.episodes` as messages, and back. Protobuf refuses lone surrogates, so text is mended here."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from broker.episodes import MAX_REASON_LENGTH, Attempt, Catalog, Failure, Output, Task, Tool, Verdict, WrittenCall
from broker.parsing import exact_json
from broker.parsing.values import as_name, native
from broker.parsing.values import valid as valid
from broker.wire import broker_pb2 as pb

SIGNAL = pb.Signal()
_fields_of_task = attrgetter(*(field.name for field in fields(Task)))


def as_dict(message: Message) -> dict[str, Any]:
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)


def encode_task(task: Task) -> pb.Task:
    return pb.Task(
        split=valid(task.split),
        index=task.index,
        task_id=valid(task.task_id),
        prompt=valid(task.prompt),
        system_prompt=valid(task.system_prompt),
        toolset=task.toolset,
        turns=task.turns,
        row=task.row,
        lane=valid(task.lane),
        digest=valid(task.digest),
    )


def encode_reference(task: Task, *, whole: bool = True) -> pb.Task:
    """Just enough to find the task again, and to tell whether it has changed. With `whole`, its row too."""
    row = task.row if whole else b""
    return pb.Task(
        split=valid(task.split), index=task.index, task_id=valid(task.task_id), row=row, digest=valid(task.digest)
    )


def decode_reference(task: pb.Task) -> Task:
    return Task(task.split, task.index, task.task_id, row=task.row, digest=task.digest)


def decode_task(task: pb.Task) -> Task:
    return Task(*_fields_of_task(task))


def encode_catalog(catalog: Catalog) -> pb.Catalog:
    return pb.Catalog(
        tasks=map(encode_task, catalog.tasks),
        whole_rows=catalog.whole_rows,
        any_tool=catalog.any_tool,
        heavy=catalog.heavy,
        components=map(valid, catalog.components),
        in_groups=catalog.in_groups,
        toolsets={name: encode_tools(tools) for name, tools in catalog.toolsets.items()},
        own_timeout=catalog.own_timeout,
    )


def decode_catalog(catalog: pb.Catalog) -> Catalog:
    return Catalog(
        tasks=tuple(map(decode_task, catalog.tasks)),
        whole_rows=catalog.whole_rows,
        any_tool=catalog.any_tool,
        heavy=catalog.heavy,
        components=tuple(catalog.components),
        in_groups=catalog.in_groups,
        toolsets={name: decode_tools(tools) for name, tools in catalog.toolsets.items()},
        own_timeout=catalog.own_timeout,
    )


def encode_attempt(attempt: Attempt | None) -> pb.Attempt | None:
    if attempt is None:
        return None
    return pb.Attempt(group=valid(attempt.group), sibling=attempt.sibling, number=attempt.number)


def decode_attempt(seed: pb.Seed) -> Attempt | None:
    if not seed.HasField("attempt"):
        return None
    return Attempt(seed.attempt.group, seed.attempt.sibling, seed.attempt.number)


def masked(failure: Failure, components: Iterable[str] = ()) -> pb.Verdict:
    """NeMo RL cannot join a group whose rewards have no components to one whose rewards do, so their names stay."""
    return pb.Verdict(failure=encode_failure(failure), components=dict.fromkeys(components, 0.0))


def encode_failure(failure: Failure) -> pb.Failure:
    return pb.Failure(kind=valid(str(failure.kind)), reason=valid(str(failure.reason)[:MAX_REASON_LENGTH]))


def decode_failure(failure: pb.Failure) -> Failure:
    return Failure(failure.kind, failure.reason)


def fill_call(call: pb.Call, tool: str, arguments: bytes, seen: int | None, key: bytes) -> None:
    """In place, since a message that is given to another's constructor is built twice."""
    call.tool = tool
    call.arguments = arguments
    if seen is not None:
        call.seen = seen
    if key:
        call.key = key


def encode_transcript(calls: Iterable[WrittenCall]) -> pb.Transcript:
    return pb.Transcript(calls=(pb.WrittenCall(**call._asdict()) for call in calls))


def decode_transcript(transcript: pb.Transcript) -> list[WrittenCall]:
    return [
        WrittenCall(call.tool, call.arguments, call.output if call.HasField("output") else None)
        for call in transcript.calls
    ]


def encode_output(output: Output) -> pb.Output:
    return pb.Output(
        text=_text(output.text),
        is_error=bool(output.is_error),
        done=bool(output.done),
        blocks=output.blocks,
        status=output.status,
        media_type=output.media_type,
    )


def _text(value: object) -> str:
    """A tool may answer with a number, or with a table, which the model then reads as JSON."""
    if isinstance(value, str):
        return valid(value)
    value = native(value)
    if value is None:
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | tuple) or as_name(value) is None:
        return exact_json.dumps(value).decode()
    return valid(str(value))


def decode_output(output: pb.Output) -> Output:
    return Output(output.text, output.is_error, output.done, output.blocks, output.status, output.media_type)


def encode_verdict(verdict: Verdict) -> pb.Verdict:
    return pb.Verdict(
        reward=verdict.reward,
        components={valid(name): value for name, value in verdict.components.items()},
        scores={valid(name): value for name, value in verdict.scores.items()},
        failure=encode_failure(verdict.failure) if verdict.failure else None,
        extra=verdict.extra,
        version=verdict.version,
        omitted=verdict.omitted,
    )


def decode_verdict(verdict: pb.Verdict) -> Verdict:
    failure = decode_failure(verdict.failure) if verdict.HasField("failure") else None
    # Protobuf's maps have no order, and a repeated verify must read the same.
    components, scores = dict(sorted(verdict.components.items())), dict(sorted(verdict.scores.items()))
    return Verdict(
        reward=verdict.reward,
        components=components,
        scores=scores,
        failure=failure,
        extra=verdict.extra,
        version=verdict.version,
        omitted=tuple(verdict.omitted),
    )


def encode_tools(tools: Sequence[Tool]) -> bytes:
    return exact_json.dumps([{"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools])


def decode_tools(tools: bytes) -> list[Tool]:
    return [Tool(**tool) for tool in exact_json.loads(tools)]


def call_hash(tool: str, arguments: bytes) -> int:
    return zlib.crc32(arguments, zlib.crc32(tool.encode()))


def encode_names(names: Iterable[str] | None) -> pb.ToolNames | None:
    return None if names is None else pb.ToolNames(names=map(valid, names))
