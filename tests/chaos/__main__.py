"""The full chaos run: failing links and processes, then batches in which rollouts carry faults of their own."""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from tests.chaos.batch import batch
from tests.chaos.run import chaos
from tests.stack import Stack

MOST_MASKED_WITH_REPLAY = 0.001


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
    faults = dict(sorted(outcome.faults.items()))
    print(f"  {outcome.faults.total()} faults in {time.monotonic() - started:.0f} s: {faults}")
    print(f"  {len(outcome.problems)} problems", *outcome.problems[:3], sep="\n    ", flush=True)
    return outcome


def passes_on_failing_hosts(rollouts, seed):
    options = {"play": chaos, "rollouts": rollouts, "seed": seed}
    plain = run("without replay", replay=False, **options)
    replayed = run("with replay", replay=True, **options)
    forgetful = run("with de-duplication switched off, which must fail", replay=True, deduplicate=False, **options)
    few_masked = replayed.masked.total() < MOST_MASKED_WITH_REPLAY * rollouts
    return few_masked and forgetful.problems and not (plain.problems or replayed.problems)


def passes_in_batches(rollouts, seed):
    options = {"play": batch, "rollouts": rollouts, "seed": seed}
    plain = run("a batch without replay", replay=False, **options)
    replayed = run("a batch with replay", replay=True, **options)
    return not (plain.problems or replayed.problems)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=10_000, help="on failing hosts; 0 leaves those runs out")
    parser.add_argument("--batch", type=int, default=4096, help="rollouts that are launched at once")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    on_hosts = not options.rollouts or passes_on_failing_hosts(options.rollouts, options.seed)
    passed = passes_in_batches(options.batch, options.seed) and on_hosts
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
