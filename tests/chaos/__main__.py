"""The full chaos run: failing links and processes, partitions, batches of faulty rollouts, and containers."""

import argparse
import resource
import subprocess
import sys

from tests.chaos.batch import batch
from tests.chaos.containers import in_containers
from tests.chaos.faults import Failing
from tests.chaos.healthy import Healthy
from tests.chaos.isolated_run import COMMAND
from tests.chaos.report import run
from tests.chaos.run import chaos

MOST_MASKED_WITH_REPLAY = 0.001


def passes_with_failures(rollouts, seed):
    options = {"play": chaos, "on": Failing, "rollouts": rollouts, "seed": seed}
    plain = run("without replay", replay=False, **options)
    replayed = run("with replay", replay=True, **options)
    forgetful = run("with de-duplication switched off, which must fail", replay=True, deduplicate=False, **options)
    few_masked = replayed.masked.total() < MOST_MASKED_WITH_REPLAY * rollouts
    return few_masked and forgetful.problems and not (plain.problems or replayed.problems)


def passes_with_events_alone(rollouts, seed):
    return not run("events alone, without replay", chaos, on=Healthy, rollouts=rollouts, seed=seed).problems


def passes_across_hosts(rollouts, seed):
    return subprocess.run([*COMMAND, str(rollouts), str(seed)]).returncode == 0


def passes_in_batches(rollouts, seed):
    options = {"play": batch, "rollouts": rollouts, "seed": seed}
    plain = run("a batch without replay", replay=False, **options)
    replayed = run("a batch with replay", replay=True, **options)
    return not (plain.problems or replayed.problems)


def passes_in_containers(rollouts, seed):
    return not run("in containers, with replay", in_containers, rollouts=rollouts, seed=seed).problems


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="A size of 0 leaves those runs out.")
    parser.add_argument("--rollouts", type=int, default=10_000, help="with failing links and processes")
    parser.add_argument("--events", type=int, default=1000, help="rollouts with everyday events, and no failure")
    parser.add_argument("--across-hosts", type=int, default=1000, help="rollouts with partitions")
    parser.add_argument("--batch", type=int, default=4096, help="rollouts that are launched at once")
    parser.add_argument("--containers", type=int, default=256, help="rollouts in containers, beside hogs")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sizes = {
        passes_with_failures: options.rollouts,
        passes_with_events_alone: options.events,
        passes_across_hosts: options.across_hosts,
        passes_in_batches: options.batch,
        passes_in_containers: options.containers,
    }
    results = [passes(size, options.seed) for passes, size in sizes.items() if size]
    passed = all(results)
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
