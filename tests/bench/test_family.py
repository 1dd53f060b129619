import subprocess
import sys

import pytest

from bench.family import measure_whole
from bench.meter import Meter

SERVER = """
import os, sys, time

def burn(seconds):
    while time.process_time() < seconds:
        pass
    os._exit(0)

print(flush=True)
input()
if os.fork() == 0:
    if os.fork() == 0:  # an orphan, which works only well after the reply
        time.sleep(1)
        burn(0.4)
    burn(0.2)
os.wait()
print(flush=True)
input()
"""


async def test_a_contender_pays_for_its_ended_children_and_late_orphans_but_not_for_a_neighbour():
    def start():
        return subprocess.Popen(
            [sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )

    async def load():
        server.stdin.write(b"\n")
        server.stdout.readline()
        return [1]

    with start() as server, subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            server.stdout.readline()
            figures = await measure_whole(Meter({"server": [server.pid]}), load())
        finally:
            server.kill()
            neighbour.kill()
    assert figures["whole_cpu_ms"] - figures["cpu_ms"] == pytest.approx(600, abs=80)
