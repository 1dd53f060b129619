"""A shell's line, read by us and by a real shell."""

import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from broker.sandbox.fork.steps import CannotFollow
from broker.sandbox.fork.words import commands, shell_words

VARIABLES = {"HOME": "/home/a b", "A": "one", "SPACED": " x  'y' \\z $A ~ ", "EMPTY": ""}
PIECES = [
    *("a", "/", " ", " ", "~", "=", "$", "é", "\\ ", "\\$", "\\\\", "''", '"\\$\\d\\""'),
    *("$A", "${A}", "$SPACED", '"$SPACED"', "$EMPTY", '"$EMPTY"', "'$A ${A:-b}'", "${EMPTY:-b c}", "${A:+$A}", '"^a$"'),
]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_a_line_is_refused_or_has_the_words_that_sh_gives(text):
    line = f"printf '%s\\0' first {text} last"
    try:
        [command] = commands(line)
        ours = shell_words(command, VARIABLES)[2:]
    except CannotFollow:
        assert "$$" in text or "~" in text
        return

    assert ours == subprocess.check_output(["/bin/sh", "-c", line], env=VARIABLES, encoding="utf-8").split("\0")[:-1]
