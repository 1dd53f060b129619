"""The full chaos run: without replay, with it, and with de-duplication switched off, which must fail."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from tests.chaos.run import chaos
from tests.stack import Stack

MOST_MASKED_WITH_REPLAY = 0.001


def run(title, **options):
    print(f"{title}:", flush=True)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        stack = Stack(Path(folder))
        try:
            outcome = uvloop.run(chaos(stack, **options))
        finally:
            stack.close()
    print(f"  {outcome.scored} scored and {outcome.masked.total()} masked {dict(outcome.masked)}")
    faults = dict(sorted(outcome.faults.items()))
    print(f"  {outcome.faults.total()} faults in {time.monotonic() - started:.0f} s: {faults}")
    print(f"  {len(outcome.problems)} problems", *outcome.problems[:3], sep="\n    ", flush=True)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    options = vars(parser.parse_args())
    plain = run("without replay", replay=False, **options)
    replayed = run("with replay", replay=True, **options)
    forgetful = run("with de-duplication switched off", replay=True, deduplicate=False, **options)
    few_masked = replayed.masked.total() < MOST_MASKED_WITH_REPLAY * options["rollouts"]
    passed = few_masked and forgetful.problems and not (plain.problems or replayed.problems)
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
