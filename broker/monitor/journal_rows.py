"""The journal's episodes, events and tasks as rows: whole for JSON, and as cells for the terminal and the page."""

import time
from collections.abc import Iterator
from typing import Any

from broker.console.text import counted
from broker.episodes import ALWAYS_MASKED, SAME_REWARD, Task
from broker.monitor.wording import excerpt, local_time, percent
from broker.wire import broker_pb2 as pb

Row = dict[str, Any]
Cells = dict[str, str]

_NOTHING = "-"
_FINDINGS = {ALWAYS_MASKED: "always masked", SAME_REWARD: "always the same reward, which teaches GRPO nothing"}


def episode_row(episode: pb.ListEpisodesResponse) -> Row:
    first = episode.events[0]
    last = episode.events[-1]
    has_ended = last.HasField("ended")
    seconds = (last.at if has_ended else time.time()) - first.at
    outcome = _outcome(last.ended) if has_ended else {"state": "open"}
    times = {"seeded_at": first.at, "seconds": round(seconds, 3)}
    return {"episode": episode.episode, **_seed(first.seeded), **times, **outcome}


def episode_cells(row: Row) -> Cells:
    if row["state"] == "masked":
        verdict = excerpt(f"{row['failure_kind']}: {row['failure_reason']}")
    elif row["state"] == "scored":
        verdict = f"{row['reward']:g}"
    else:
        verdict = "open"
    return {
        "episode": row["episode"],
        "seeded": local_time(row["seeded_at"]),
        "bundle": row["bundle"],
        "job": row["job"],
        "task": row["task_id"] or Task(row["split"], row["index"]).place or _NOTHING,
        "seconds": f"{row['seconds']:.1f}",
        "verdict": verdict,
    }


def event_rows(episode: pb.ListEpisodesResponse) -> Iterator[Row]:
    for event in episode.events:
        after = round(event.at - episode.events[0].at, 3)
        yield {"at": event.at, "after": after, "event": event.WhichOneof("kind"), **_details(event)}


def _details(event: pb.Event) -> Row:
    def texts(*names: str) -> Row:
        return {name: getattr(event.texts, name) if event.HasField("texts") else None for name in names}

    match event.WhichOneof("kind"):
        case "seeded":
            return _seed(event.seeded) | texts("system_prompt", "prompt")
        case "placed":
            return {"worker": event.placed.worker}
        case "called":
            call = event.called.call
            arguments = call.arguments.decode(errors="replace")
            return {"step": event.called.number, "tool": call.tool, "arguments": arguments}
        case "answered":
            answered = event.answered
            return {"step": answered.step, "digest": answered.digest.hex(), "is_error": answered.is_error} | texts(
                "output"
            )
        case "assumed_resend":
            return {"resend": event.assumed_resend}
        case "requeued":
            return {"reason": event.requeued.reason}
        case "scoring":
            return texts("reply")
        case "ended":
            return _outcome(event.ended)
    return {}


def _seed(seeded: pb.Seeded) -> Row:
    seed = seeded.seed
    task = {"split": seed.task.split, "index": seed.task.index, "task_id": seed.task.task_id}
    purpose = {"recorded": seed.recorded, "probe": seed.probe}
    return {"bundle": seed.bundle, "version": seeded.version, "job": seed.job, **task, **purpose}


def _outcome(verdict: pb.Verdict) -> Row:
    if verdict.HasField("failure"):
        return {"state": "masked", "failure_kind": verdict.failure.kind, "failure_reason": verdict.failure.reason}
    return {
        "state": "scored",
        "reward": verdict.reward,
        "reward_components": dict(sorted(verdict.components.items())),
        "scores": dict(sorted(verdict.scores.items())),
    }


def task_row(result: pb.TaskResult, query: pb.ListTasksRequest) -> Row:
    """A figure that no reward stands behind is None, not 0."""
    row: Row = {"bundle": result.bundle, "split": result.split, "task": result.task}
    if query.by_job:
        row["job"] = result.job
    if query.period:
        row["since"] = result.since
    row |= {"plays": result.scored + result.masked, "scored": result.scored, "masked": result.masked}
    for figure in ("mean", "spread", "lowest", "highest"):
        row[figure] = getattr(result, figure) if result.scored else None
    row["finding"] = result.finding or None
    row["failure_kind"] = result.failure.kind if result.masked else None
    row["failure_reason"] = result.failure.reason if result.masked else None
    return row


def task_cells(row: Row) -> Cells:
    cells: Cells = {name: row[name] or _NOTHING for name in ("bundle", "split", "task", "job") if name in row}
    if "since" in row:
        cells["since"] = local_time(row["since"])
    note = row["finding"] or ""
    if row["finding"] == ALWAYS_MASKED:
        note = excerpt(f"{note}: {row['failure_reason']}")
    return cells | {
        "plays": str(row["plays"]),
        "mean": f"{row['mean']:.4g}" if row["scored"] else _NOTHING,
        "spread": f"{row['spread']:.3g}" if row["scored"] else _NOTHING,
        "masked": f"{row['masked']} ({percent(row['masked'], row['plays'])})" if row["masked"] else "0",
        "note": note,
    }


def tasks_in_short(page: pb.ListTasksResponse, query: pb.ListTasksRequest) -> str:
    if not page.total:
        return "No such episode has ended."
    total = counted(page.total, "line" if query.by_job or query.period else "task")
    findings = [f"{page.findings[name]:,} {words}" for name, words in _FINDINGS.items() if name in page.findings]
    return f"{total}: {'; '.join(findings)}." if findings else f"{total}."
