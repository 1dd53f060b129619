"""The run across hosts, which needs a process of its own. Start it with `COMMAND`, its rollouts and its seed."""

import sys

from tests.chaos.hosts import SeparateHosts
from tests.chaos.network import ISOLATED
from tests.chaos.report import run
from tests.chaos.run import chaos

COMMAND = [*ISOLATED, sys.executable, "-m", "tests.chaos.isolated_run"]


def main():
    rollouts, seed = map(int, sys.argv[1:])
    outcome = run("across hosts, with replay", chaos, on=SeparateHosts, rollouts=rollouts, seed=seed)
    if outcome.problems:
        sys.exit(1)
    if not (outcome.scored and outcome.replayed and outcome.masked):
        sys.exit("error: some rollouts must be scored, some replayed and some masked, or the run has shown nothing.")


if __name__ == "__main__":
    main()
