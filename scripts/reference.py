"""Writes the flag tables of docs/reference.md from the commands' own parsers."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from broker.cli.main import build_parser as broker_parser
from broker.console.options import add_flags
from broker.sandbox.options import SandboxOptions
from gym_facade.cli import build_parser as facade_parser

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"


def rows_of(command: argparse.ArgumentParser) -> Iterator[tuple[str, str]]:
    for action in command._actions:
        if action.dest not in ("help", "config"):
            name = " ".join(filter(None, [*action.option_strings[:1], action.metavar]))
            yield name, action.help


def table(rows: list[tuple[str, str]]) -> str:
    lines = [f"| `{name}` | {meaning} |".replace("|URL", "\\|URL") for name, meaning in rows]
    return "\n".join(["| Argument | Meaning |", "|---|---|", *lines]) + "\n\n" if rows else ""


def tables() -> str:
    commands = [
        command
        for parser in (broker_parser(), facade_parser())
        for command in parser._subparsers._group_actions[0].choices.values()
    ]
    shared = list(rows_of(next(command for command in commands if command.prog.endswith("reload"))))
    text = "Every subcommand takes `--config FILE`. Those that dial a broker take these:\n\n" + table(shared)
    sandboxes = argparse.ArgumentParser()
    add_flags(sandboxes, SandboxOptions)
    text += "`serve`, `check`, `eval`, `build` and `export` take these for [the sandboxes](sandboxes.md):\n\n"
    text += table(list(rows_of(sandboxes)))
    shared += rows_of(sandboxes)
    for command in commands:
        rows = list(rows_of(command))
        dials = any(name.startswith("--broker ") for name, _ in rows)
        summary = f"{command.description[0].upper()}{command.description[1:]}.{' It dials a broker.' * dials}"
        text += f"### `{command.prog}`\n\n{summary}\n\n" + table([row for row in rows if row not in shared])
    return text


def rewritten(page: str) -> str:
    return re.sub(r"(?s)(?<=<!-- flags -->\n).*(?=<!-- /flags -->)", lambda _: tables(), page)


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text()))
