"""`episode-broker init`: writes an environment that works, to be changed into one's own."""

import argparse
import shlex
import shutil
from pathlib import Path
from typing import Annotated, Literal

from broker.console.options import Options, lower_case, option, read_options
from broker.console.text import printable
from broker.episodes import BrokerError

_STARTERS = Path(__file__).with_name("starters")
_SOURCES = {"python": "{}/guess.py", "harbor": "harbor:{}", "bundle": "{}"}
_FLAGS = {"bundle": ["--sandbox", "fork"]}
_MODEL = ["--model", "NAME", "--base-url", "http://localhost:8000/v1"]


class InitOptions(Options):
    kind: Annotated[Literal["python", "harbor", "bundle"], lower_case] = option(
        "python", "KIND", "python for a class, harbor for a terminal task, or bundle for AgentEnv"
    )


def run(arguments: argparse.Namespace) -> None:
    kind = read_options(InitOptions, arguments).kind
    folder = Path(arguments.folder)
    starter = _STARTERS / kind
    files = sorted(path for path in starter.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    copies = {path: folder / path.relative_to(starter) for path in files}
    try:
        if taken := next((copy for copy in copies.values() if copy.exists()), None):
            raise BrokerError(f"{taken} exists, so nothing was written. Give another folder.")
        for path, copy in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    except OSError as error:
        raise BrokerError(f"cannot write {error.filename}: {error.strerror}. Give another folder.") from None
    place = f"./{folder}" if str(folder).startswith("-") else folder
    source = [_SOURCES[kind].format(place), *_FLAGS.get(kind, [])]
    for line in (
        *(f"wrote {copy}" for copy in copies.values()),
        "Next, check it, and have a model play it:",
        f"  episode-broker check {shlex.join(source)}",
        f"  episode-broker eval {shlex.join([*source, *_MODEL])}",
    ):
        print(printable(line))
