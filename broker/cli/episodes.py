"""`episode-broker episodes`: the journal, from a running broker or from a state folder."""

import argparse
import asyncio
import contextlib
import json
import re
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from broker.client.options import DialOptions
from broker.console.options import Count, File, JsonOptions, option, read_options
from broker.console.text import printable
from broker.episodes import BrokerError
from broker.journal.store import Store
from broker.wire import broker_pb2 as pb

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SHOWN_WIDTH = 200


class EpisodesOptions(JsonOptions, DialOptions):
    failed: bool = option(False, "", "only masked episodes")
    bundle: str = option("", "NAME", "only this bundle's")
    job: str = option("", "NAME", "only this job's")
    since: str = option("", "WHEN", "only those seeded since an age (600, 10m, 2h, 1d) or an ISO date and time")
    limit: Count | None = option(None, "N", "the newest N; 0 for all (default: 50, or all with --json)")
    state_dir: File | None = option(None, "DIR", "read this folder's journal instead of asking a broker")


def run(arguments: argparse.Namespace) -> None:
    options = read_options(EpisodesOptions, arguments)
    if arguments.broker and not arguments.state_dir:  # the flag beats a variable that names some broker's folder
        options = options.model_copy(update={"state_dir": None})
    limit = options.limit
    if limit is None:
        limit = 0 if options.as_json else 50
    query = pb.ListEpisodesRequest(
        episode=arguments.episode.strip().lower(),
        bundle=options.bundle,
        job=options.job,
        failed=options.failed,
        since=_since(options.since),
        limit=limit,
    )
    found = _find(options, query)
    if query.episode and not found:
        raise BrokerError(f'the journal has no episode "{query.episode}". List those it has with no id.')
    rows = list(_timeline(found[0]) if query.episode else map(_summary, reversed(found)))
    if options.as_json:
        for row in rows:
            print(json.dumps(row))
    elif query.episode:
        _print_table([_event_cells(row) for row in rows])
    else:
        _print_table([_episode_cells(row) for row in rows])
        if len(rows) == limit > 0:
            print(f"(the newest {limit}; see --limit)")


def _find(options: EpisodesOptions, query: pb.ListEpisodesRequest) -> list[pb.ListEpisodesResponse]:
    if options.state_dir:
        with contextlib.closing(Store(options.state_dir)) as store:
            return list(store.episodes(query))

    async def ask() -> list[pb.ListEpisodesResponse]:
        return [episode async for episode in options.admin().list_episodes(query)]

    return asyncio.run(ask())


def _since(text: str) -> float:
    if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", text.lower()):
        return time.time() - float(age[1]) * _UNITS[age[2]]
    try:
        return datetime.fromisoformat(text).timestamp() if text else 0
    except ValueError:
        raise BrokerError(
            f'--since is "{text}". Give an age such as 10m, or a time such as 2026-01-31T09:00.'
        ) from None


def _summary(episode: pb.ListEpisodesResponse) -> dict[str, Any]:
    first = episode.events[0]
    last = episode.events[-1]
    ended = last.HasField("ended")
    outcome = _outcome(last.ended) if ended else {"state": "open"}
    times = {"seeded_at": first.at, "seconds": round((last.at if ended else time.time()) - first.at, 3)}
    return {"episode": episode.episode, **_seed(first.seeded), **times, **outcome}


def _seed(seeded: pb.Seeded) -> dict[str, Any]:
    seed = seeded.seed
    task = {"split": seed.task.split, "index": seed.task.index, "task_id": seed.task.task_id}
    return {"bundle": seed.bundle, "version": seeded.version, "job": seed.job, **task}


def _outcome(verdict: pb.Verdict) -> dict[str, Any]:
    if verdict.HasField("failure"):
        return {"state": "masked", "failure_kind": verdict.failure.kind, "failure_reason": verdict.failure.reason}
    return {"state": "scored", "reward": verdict.reward}


def _timeline(episode: pb.ListEpisodesResponse) -> Iterator[dict[str, Any]]:
    for event in episode.events:
        kind = event.WhichOneof("kind")
        details: dict[str, Any] = {}
        if kind == "seeded":
            details = _seed(event.seeded)
        elif kind == "placed":
            details = {"worker": event.placed.worker}
        elif kind == "called":
            call = event.called.call
            details = {
                "step": event.called.number,
                "tool": call.tool,
                "arguments": call.arguments.decode(errors="replace"),
            }
        elif kind == "answered":
            details = {"step": event.answered.step, "digest": event.answered.digest.hex()}
        elif kind == "assumed_resend":
            details = {"resend": event.assumed_resend}
        elif kind == "requeued":
            details = {"reason": event.requeued.reason}
        elif kind == "ended":
            details = _outcome(event.ended)
        yield {"at": event.at, "after": round(event.at - episode.events[0].at, 3), "event": kind, **details}


def _event_cells(row: dict[str, Any]) -> dict[str, Any]:
    details = {name: value for name, value in row.items() if name not in ("at", "after", "event")}
    if "arguments" in details:
        details["arguments"] = details["arguments"][:_SHOWN_WIDTH]
    return {
        "at": _local(row["at"]),
        "after": f"{row['after']:.3f}",
        "event": row["event"],
        "details": " ".join(f"{name}={value}" for name, value in details.items()),
    }


def _episode_cells(row: dict[str, Any]) -> dict[str, Any]:
    if row["state"] == "masked":
        verdict = f"{row['failure_kind']}: {row['failure_reason']}"[:_SHOWN_WIDTH]
    elif row["state"] == "scored":
        verdict = f"{row['reward']:g}"
    else:
        verdict = "open"
    return {
        "episode": row["episode"],
        "seeded": _local(row["seeded_at"]),
        "bundle": row["bundle"],
        "job": row["job"],
        "task": row["task_id"] or "-",
        "seconds": f"{row['seconds']:.1f}",
        "verdict": verdict,
    }


def _local(at: float) -> str:
    return datetime.fromtimestamp(at).isoformat(" ", "seconds")


def _print_table(rows: list[dict[str, Any]]) -> None:
    """Never wrapped or cut, so that an id can be copied and a line can be searched for."""
    if not rows:
        print("no episodes")
        return
    lines = [[name.upper() for name in rows[0]]]
    lines += [[printable(str(cell)) for cell in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
