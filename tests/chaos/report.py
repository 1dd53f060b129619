"""Plays one run on a stack of its own, and prints its outcome."""

import tempfile
import time
from pathlib import Path

import uvloop

from tests.stack import Stack


def run(title, play, **options):
    print(f"{title}:", flush=True)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        stack = Stack(Path(folder))
        try:
            outcome = uvloop.run(play(stack, **options))
        finally:
            stack.close()
    print(f"  {outcome.scored} scored and {outcome.masked.total()} masked {dict(outcome.masked)}")
    if outcome.replayed:
        print(f"  {outcome.replayed} were replayed")
    faults = dict(sorted(outcome.faults.items()))
    print(f"  {outcome.faults.total()} faults in {time.monotonic() - started:.0f} s: {faults}")
    print(f"  {len(outcome.problems)} problems", *outcome.problems[:3], sep="\n    ", flush=True)
    return outcome
