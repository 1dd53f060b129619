import subprocess
import sys

from examples.ports import free_port, port_block
from tests.upstreams import ROOT

MANY = 300


def test_no_port_is_given_twice_nor_to_another_process():
    ours = [free_port() for _ in range(MANY)]
    program = f"from examples.ports import free_port; print(*(free_port() for _ in range({MANY})))"
    theirs = map(int, subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).split())
    assert len({*ours, *theirs}) == 2 * MANY


def test_blocks_share_no_port_with_each_other_or_with_single_ones():
    with port_block() as one, port_block() as other:
        single = [free_port() for _ in range(MANY)]
    assert len({*one, *other, *single}) == len(one) + len(other) + MANY
