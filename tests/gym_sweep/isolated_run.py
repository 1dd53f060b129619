"""The sweep's own process, which `__main__` starts behind `ISOLATED` with the servers' names."""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.gym_sweep import isolation
from tests.gym_sweep.outcome import passed, summary
from tests.gym_sweep.shipped import Shipped
from tests.stack import until
from tests.upstreams import ROOT


async def start_ray(home):
    """One for all the servers that would each start their own. It ends with this process."""
    address = home / "ray-address"
    command = [sys.executable, "-P", ROOT / "examples/private_ray.py", address]
    ray = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return ray, await until(lambda: address.exists() and address.read_text(), "Ray")


async def sweep_all(names, home):
    from tests.gym_sweep.sweep import sweep  # imports Gym, which takes its working folder from ours

    outcomes = []
    _ray = ray_address = None
    for shipped in map(Shipped, names):
        if shipped.uses_ray and not ray_address:
            _ray, ray_address = await start_ray(home)
        with isolation.writable(shipped.folder):
            outcomes.append(await sweep(shipped, ray_address))
        print(outcomes[-1], flush=True)
    return outcomes


def main():
    home = Path(tempfile.mkdtemp())
    isolation.prepare(home)
    os.chdir(home)
    outcomes = asyncio.run(sweep_all(sys.argv[1:], home))
    print(summary(outcomes))
    print("passed" if passed(outcomes) else "FAILED: some server differs, or none was compared")
    sys.exit(not passed(outcomes))


if __name__ == "__main__":
    main()
