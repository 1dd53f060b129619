"""Which of the journal's episodes a question means, and how much of each is shown."""

import itertools
from collections.abc import Iterator

from broker.console.text import shortened
from broker.episodes import MIB, Task
from broker.journal.rows import prompts_in, task_name
from broker.journal.store import Entry, Store
from broker.wire import broker_pb2 as pb

_SHOWN_BYTES = 16 * MIB
"""Of a row's prompts, and of all an episode's arguments, so that its timeline fits one message."""
_SHOWN_EXTRA_BYTES = 64 * 1024


def list_episodes(store: Store, query: pb.ListEpisodesRequest) -> Iterator[pb.ListEpisodesResponse]:
    if query.episode:
        return _timeline(store, query.episode)
    chosen = (entry for entry in _entries_in(store, query) if _has_outcome(entry, query) and _has_task(entry, query))
    return map(summary_of, itertools.islice(chosen, query.limit or None))


def _entries_in(store: Store, query: pb.ListEpisodesRequest) -> Iterator[Entry]:
    """Those of the query's bundle, job and time, newest first."""
    bundle = query.bundle
    job = query.job
    until = query.until
    for entry in store.entries(query.since):
        if until and entry.first.at >= until:
            continue
        if bundle and entry.first.seeded.seed.bundle != bundle:
            continue
        if not job or entry.first.seeded.seed.job == job:
            yield entry


def _has_task(entry: Entry, query: pb.ListEpisodesRequest) -> bool:
    if not query.task:
        return True
    task = entry.first.seeded.seed.task
    names = (task_name(task), Task(task.split, task.index).place)
    return query.task.casefold() in map(str.casefold, names)


def _has_outcome(entry: Entry, query: pb.ListEpisodesRequest) -> bool:
    """A masked episode has no reward, so its 0 matches none."""
    is_masked = entry.last is not None and entry.last.ended.HasField("failure")
    if query.failed and not is_masked:
        return False
    if not (query.HasField("min_reward") or query.HasField("max_reward")):
        return True
    if entry.last is None or is_masked:
        return False
    reward = entry.last.ended.reward
    too_low = query.HasField("min_reward") and reward < query.min_reward
    too_high = query.HasField("max_reward") and reward > query.max_reward
    return not (too_low or too_high)


def summary_of(entry: Entry) -> pb.ListEpisodesResponse:
    events = [entry.first, entry.last] if entry.last else [entry.first]
    return _without_bulk(entry.episode, events, extra_bytes=0)


def _timeline(store: Store, episode: str) -> Iterator[pb.ListEpisodesResponse]:
    events = store.timeline(episode)
    calls = [event.called.call for event in events if event.HasField("called")]
    if sum(len(call.arguments) for call in calls) > _SHOWN_BYTES:
        for call in calls:
            arguments, _ = shortened(call.arguments.decode(errors="replace"), _SHOWN_BYTES // len(calls))
            call.arguments = arguments.encode()
    for event in events:
        if event.seeded.seed.task.row and not event.texts.prompt:
            _show_prompts(event)
    if events:
        yield _without_bulk(episode, events, extra_bytes=_SHOWN_EXTRA_BYTES)


def _show_prompts(first: pb.Event) -> None:
    """A row that is its own task is in the journal whole."""
    system_prompt, prompt = prompts_in(first.seeded.seed.task.row)
    if system_prompt or prompt:
        first.texts.system_prompt, _ = shortened(system_prompt, _SHOWN_BYTES // 2)
        first.texts.prompt, _ = shortened(prompt, _SHOWN_BYTES // 2)


def _without_bulk(episode: str, events: list[pb.Event], extra_bytes: int) -> pb.ListEpisodesResponse:
    """Only recovery and repeated verifies need a whole row, or a Gym server's long reply."""
    for event in events:
        if event.seeded.seed.task.row:
            task = event.seeded.seed.task
            task.task_id = task_name(task)
            task.row = b""
        if len(event.ended.extra) > extra_bytes:
            event.ended.extra = b""
    return pb.ListEpisodesResponse(episode=episode, events=events)
