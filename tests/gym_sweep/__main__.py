"""Plays the example rows of Gym's resources servers directly and through the broker. Fails if any result differs.

Packages that a server needs and this environment lacks may be given in a folder on PYTHONPATH.
"""

import argparse
import subprocess
import sys

from tests.chaos.network import ISOLATED
from tests.gym_sweep import shipped
from tests.gym_sweep.isolation import environment
from tests.upstreams import ROOT


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gym_sweep", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a folder in resources_servers (default: all)")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in shipped.names()]:
        parser.error(f"Gym has no server called {', '.join(unknown)}. Name a folder in {shipped.SERVERS}.")
    command = [*ISOLATED, sys.executable, "-m", "tests.gym_sweep.isolated_run", *(names or shipped.names())]
    sys.exit(subprocess.run(command, env=environment(), cwd=ROOT).returncode)


if __name__ == "__main__":
    main()
