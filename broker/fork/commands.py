"""The commands of a `RUN` line, as steps. A command that is not known to be harmless is refused, never passed over."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from broker.fork.pip_options import pip_install
from broker.fork.steps import CannotFollow, FileCommand, Step, resolved

# A server owns every file that it sees, and has a virtual environment already.
_HARMLESS = ("useradd", "adduser", "groupadd", "addgroup", "usermod", "chown", "chgrp", "true")
_FILE_OPTIONS = {"mkdir": "-p|--parents", "rm": "-[rRf]+", "chmod": "-R", "touch": "-c"}


def program_of(command: Sequence[str]) -> str:
    """Its name alone: `/usr/local/bin/python3.12` is `python`."""
    return re.sub(r"^(python|pip)3(\.\d+)?$", r"\1", PurePosixPath(command[0]).name)


def steps_of(commands: Sequence[Sequence[str]], folder: PurePosixPath, variables: Mapping[str, str]) -> Iterator[Step]:
    for command in commands:
        match [program_of(command), *command[1:]]:
            case ["pip", "install", *words] | ["python", "-m", "pip", "install", *words]:
                yield pip_install(words, folder, variables)
            case ["uv", "pip", "install", *words]:
                yield pip_install(words, folder, variables)
            case ["cd", path]:
                folder = resolved(folder, path)
            case [program, *words] if program in _FILE_OPTIONS:
                yield _file_command(program, words, folder)
            case ["set", *_] | ["pip", "cache", "purge"] | ["python", "-m", "venv", _]:
                pass
            case [program, *_] if program in _HARMLESS:
                pass
            case _:
                raise CannotFollow(
                    f"--sandbox fork cannot run `{' '.join(command[:2])}`: of RUN, it follows pip install and simple "
                    "file commands. Get what that line makes from a Python package or a COPY"
                )


def _file_command(program: str, words: Sequence[str], folder: PurePosixPath) -> FileCommand:
    options = [word for word in words if word.startswith("-")]
    paths = [word for word in words if not word.startswith("-")]
    for option in options:
        if not re.fullmatch(_FILE_OPTIONS[program], option):
            raise CannotFollow(f"`{program} {option}` is not followed. Leave that option out")
    if program == "mkdir":
        options = ["-p"]  # the base image's folders, such as /opt, are not among the image's files
    elif program == "chmod" and paths:
        options.append(paths.pop(0))  # the mode
    return FileCommand((program, *options, *(resolved(folder, path) for path in paths)))
