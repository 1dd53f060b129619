import subprocess
import sys

from tests.upstreams import ROOT, free_port

MANY = 300


def test_no_port_is_given_twice_nor_to_another_process():
    ours = [free_port() for _ in range(MANY)]
    program = f"from tests.upstreams import free_port; print(*(free_port() for _ in range({MANY})))"
    theirs = map(int, subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).split())
    assert len({*ours, *theirs}) == 2 * MANY
