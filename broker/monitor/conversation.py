"""One episode of the journal as a conversation. The terminal and the page only lay it out, so they cannot differ.

Every line of it is printable. None is markup.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import orjson

from broker.console.text import printable
from broker.episodes import TEST_OUTPUT, Task
from broker.monitor.wording import local_time
from broker.wire import broker_pb2 as pb

_NOT_KEPT = "(not kept)"
_EMPTY = "(empty)"


class Turn(NamedTuple):
    after: str
    """The time since the seed."""
    speaker: str
    """One of system, prompt, model, tool, error, broker, scored and masked."""
    lines: list[str]


class Conversation(NamedTuple):
    facts: dict[str, str]
    turns: list[Turn]


def conversation_of(episode: pb.ListEpisodesResponse) -> Conversation:
    first = episode.events[0]
    turns = [
        Turn(f"{event.at - first.at:.3f}s", speaker, _lines(text))
        for event in episode.events
        for speaker, text in _said(event)
    ]
    if not episode.events[-1].HasField("ended"):
        turns.append(Turn("", "broker", ["The episode is still open."]))
    facts = {"episode": episode.episode, **_facts(first)}
    return Conversation({name: printable(fact) for name, fact in facts.items() if fact}, turns)


def _facts(first: pb.Event) -> dict[str, str]:
    seeded = first.seeded
    task = seeded.seed.task
    place = Task(task.split, task.index).place
    return {
        "task": f"{task.task_id}, {place}" if task.task_id and place else task.task_id or place,
        "bundle": f"{seeded.seed.bundle}, version {seeded.version}" if seeded.version else seeded.seed.bundle,
        "job": seeded.seed.job,
        "seeded": local_time(first.at),
    }


def _said(event: pb.Event) -> Iterator[tuple[str, str]]:
    """Each speaker in turn, and the text."""
    is_kept = event.HasField("texts")
    texts = event.texts
    match event.WhichOneof("kind"):
        case "seeded":
            if event.seeded.seed.recorded:
                yield "broker", "This plays a recorded rollout again, to score it anew."
            if event.seeded.seed.probe:
                yield "broker", "This is played only to learn of its task, as an export does."
            if texts.system_prompt:
                yield "system", texts.system_prompt
            yield "prompt", texts.prompt or ("(only the trainer has it)" if is_kept else _NOT_KEPT)
        case "placed":
            yield "broker", f"Given a slot on worker {event.placed.worker}."
        case "started":
            yield "broker", "Deployed."
        case "called":
            call = event.called.call
            yield "model", f"{call.tool}({call.arguments.decode(errors='replace')})"
        case "answered":
            yield "error" if event.answered.is_error else "tool", texts.output or (_EMPTY if is_kept else _NOT_KEPT)
        case "assumed_resend" if event.assumed_resend:
            yield "broker", "A repeated call was taken for a resend, without proof."
        case "rebuilding":
            yield "broker", "The calls above do not count. Those below are taken from the verify's transcript."
        case "requeued":
            yield "broker", f"Back in the queue: {event.requeued.reason}"
        case "scoring":
            yield "model", texts.reply or ("(no last reply)" if is_kept else "(its last reply is not kept)")
        case "ended" if event.ended.HasField("failure"):
            failure = event.ended.failure
            yield "masked", "\n".join([f"{failure.kind}: {failure.reason}", *_added_to(event.ended)])
        case "ended":
            yield "scored", "\n".join(_scoring(event.ended))


def _scoring(verdict: pb.Verdict) -> Iterator[str]:
    yield f"reward {verdict.reward:g}"
    yield from _figures("of which", verdict.components)
    yield from _figures("score", verdict.scores)
    yield from _added_to(verdict)


def _added_to(verdict: pb.Verdict) -> Iterator[str]:
    """The tests' output is shown as the lines that it is."""
    added = orjson.loads(verdict.extra or b"{}")
    if isinstance(added.get(TEST_OUTPUT), str):
        yield f"the tests ended with:\n{added.pop(TEST_OUTPUT) or _EMPTY}"
    if added and not verdict.HasField("failure"):
        yield f"the source adds {orjson.dumps(added).decode()}"


def _figures(kind: str, figures: Mapping[str, float]) -> Iterator[str]:
    return (f"{kind} {printable(name)} {figure:g}" for name, figure in sorted(figures.items()))


def _lines(text: str) -> list[str]:
    return [printable(line.expandtabs(4)) for line in re.split(r"\r?\n", text.rstrip("\r\n"))]
