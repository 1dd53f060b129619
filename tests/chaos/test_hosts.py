import subprocess

from tests.chaos.isolated_run import COMMAND
from tests.stack import ROOT


def test_across_partitioned_hosts_every_rollout_ends_with_its_true_reward_or_a_mask():
    rollouts = "100"
    seed = "7"
    done = subprocess.run([*COMMAND, rollouts, seed], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
