"""Every command of both programs runs in `run_command`."""

import os
import subprocess
import sys

from tests.stack import ROOT

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
COMMAND = """
from broker.console.process import run_command
from broker.episodes import BrokerError

def command():
    print("caf\\u00e9 \\ud800")
    raise BrokerError("no th\\u00e9")

run_command(command)
"""


def test_a_command_prints_utf8_under_an_ascii_locale():
    done = subprocess.run([sys.executable, "-c", COMMAND], cwd=ROOT, env=os.environ | ASCII, capture_output=True)

    assert (done.stdout.decode(), done.stderr.decode()) == ("café \\ud800\n", "error: no thé\n")
