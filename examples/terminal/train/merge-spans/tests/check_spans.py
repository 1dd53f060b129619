"""The model's code runs in a process of its own and as nobody, so it cannot touch the tests or the reward."""

import json
import subprocess
import sys

import pytest

ASK = """
import json, spans
given = [tuple(span) for span in json.loads(input())]
print(json.dumps([spans.merge(given), given]))
"""


@pytest.mark.parametrize(
    ("given", "merged"),
    [
        ([], []),
        ([[5, 6], [1, 2]], [[1, 2], [5, 6]]),
        ([[1, 2], [2, 3]], [[1, 3]]),
        ([[2, 3], [1, 9], [4, 5]], [[1, 9]]),
    ],
)
def test_merge(given, merged):
    answer = subprocess.check_output(
        [sys.executable, "-c", ASK], input=json.dumps(given).encode(), cwd="/app", user="nobody"
    )
    assert json.loads(answer) == [merged, given]
