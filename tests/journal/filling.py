"""Journals that a test writes itself."""

import contextlib
import itertools
import time

from broker.journal.store import END, OTHER, SEED, Store
from broker.wire import broker_pb2 as pb

_ids = itertools.count()


def rows_of(outcome, task="t", *, age=0, at=None, output=None, row=b"", **seed):
    """One episode. Its outcome is a reward, a reason to mask it, or None while it is open."""
    episode = f"{next(_ids):032x}"
    named = {"row": row} if row else {"split": "train", "task_id": task}
    seed = {"bundle": "b", "job": "j", "task": named} | seed
    events = [(SEED, pb.Event(seeded={"seed": seed}), None)]
    if output is not None:
        events.append((OTHER, pb.Event(answered={"step": 1}), pb.Texts(output=output).SerializeToString()))
    if isinstance(outcome, str):
        events.append((END, pb.Event(ended={"failure": {"kind": "verifier_error", "reason": outcome}}), None))
    elif outcome is not None:
        events.append((END, pb.Event(ended={"reward": outcome}), None))
    values = []
    for mark, event, texts in events:
        event.at = at or time.time() - age
        values += (episode, mark, event.SerializeToString(), texts)
    return values


@contextlib.contextmanager
def journal_of(folder, episodes):
    with contextlib.closing(Store(folder, writable=True)) as store:
        store.append(list(itertools.chain.from_iterable(episodes)))
        yield store
