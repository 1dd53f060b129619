"""Journals that a test writes itself."""

import contextlib
import itertools
import time
from collections import namedtuple

from broker.journal.store import END, OTHER, SEED, Store
from broker.wire import broker_pb2 as pb

Row = namedtuple("Row", "episode boundary event texts")
_ids = itertools.count()


def rows_of(outcome, task="t", *, age=0, at=None, output=None, row=b"", version="", kind="verifier_error", **seed):
    """One episode. Its outcome is a reward, a reason to mask it, or None while it is open."""
    episode = f"{next(_ids):032x}"
    named = (
        {"row": row}
        if row
        else {"split": seed.pop("split", "train"), "task_id": task, "digest": seed.pop("digest", "")}
    )
    seed = {"bundle": "b", "job": "j", "task": named} | seed
    events = [(SEED, pb.Event(seeded={"seed": seed, "version": version}), None)]
    if output is not None:
        events.append((OTHER, pb.Event(answered={"step": 1}), {"output": output}))
    if isinstance(outcome, str):
        events.append((END, pb.Event(ended={"failure": {"kind": kind, "reason": outcome}}), None))
    elif outcome is not None:
        events.append((END, pb.Event(ended={"reward": outcome}), None))
    for _, event, _ in events:
        event.at = at or time.time() - age
    return [Row(episode, *each) for each in events]


@contextlib.contextmanager
def journal_of(folder, episodes):
    rows = list(itertools.chain.from_iterable(episodes))
    with contextlib.closing(Store(folder, writable=True)) as store:
        store.append([value for row in rows for value in (row.episode, row.boundary, row.event.SerializeToString())])
        for seq, row in enumerate(rows, 1):
            if row.texts:
                store.append_texts([(seq, row.texts)])
        yield store
