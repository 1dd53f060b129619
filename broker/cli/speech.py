"""One speaker's lines in a terminal."""

from collections.abc import Iterable


def print_speech(margin: str, lines: Iterable[str]) -> None:
    """Only we write in the margin, so no text can pass for another speaker's."""
    for line in lines:
        print(f"{margin}{line}".rstrip())
        margin = " " * len(margin)
